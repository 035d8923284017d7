import pytest

from appliance.settings.policy import format_time, parse_policy
from engine.errors import MoeboxError


@pytest.mark.parametrize(
    ("typed", "shown"),
    [("90", "90s"), ("15 min", "15m"), ("15M", "15m"), ("1.5h", "90m"), ("1h30m", "90m"), ("1 day 24 hours", "2d")],
)
def test_a_time_is_read_as_people_write_it_and_shown_so_that_it_reads_the_same(typed, shown):
    policy = parse_policy({"idle_unload": typed})
    assert format_time(policy.idle_unload) == shown
    assert parse_policy({"idle_unload": shown}) == policy


@pytest.mark.parametrize("typed", ["0", "-1", "500ms", "1h30", "1,5h", "1 month", "", True])
def test_a_time_that_is_open_to_doubt_is_refused(typed):
    with pytest.raises(MoeboxError, match="such as 90s"):
        parse_policy({"idle_unload": typed})


def test_never_is_no_time():
    assert parse_policy({"idle_unload": " Never"}).idle_unload is None
