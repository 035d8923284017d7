import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.text.stream import TextStream


def run(stops, pieces):
    stream = TextStream(stops)
    return [*map(stream.push, pieces), stream.flush()], stream.stopped


@pytest.mark.parametrize(
    ("stops", "pieces", "chunks", "stopped"),
    [
        (["END"], [b"a", b"EN", b"D", b"more"], ["a", "", "", "", ""], True),
        (["END"], [b"a", b"EN"], ["a", "", "EN"], False),
        (["END"], [b"EN", b"E", b"x"], ["", "EN", "Ex", ""], False),
        (["aab"], [b"aa", b"a", b"b"], ["", "a", "", ""], True),
        (["abcd", "bc"], [b"abcd"], ["a", ""], True),
        ([""], [b"a"], ["a", ""], False),
        ([], [b"\xe4", b"\xbd", b"\xa0!"], ["", "", "你!", ""], False),
        ([], [b"a\xf0\x9f"], ["a", ""], False),
        ([], [b"\xff", b"\xe4a"], ["\ufffd", "\ufffda", ""], False),
        (["你"], [b"a\xe4", b"\xbd\xa0b"], ["a", "", ""], True),
    ],
)
def test_chunks(stops, pieces, chunks, stopped):
    assert run(stops, pieces) == (chunks, stopped)


@given(st.lists(st.text("ab你", min_size=1, max_size=4), max_size=3), st.text("ab你🙂"), st.integers(1, 5))
def test_streamed_equals_whole(stops, text, step):
    data = text.encode()
    chunks, stopped = run(stops, [data[start : start + step] for start in range(0, len(data), step)])
    assert "".join(chunks) == "".join(run(stops, [data])[0])
    assert stopped == any(stop in text for stop in stops)
    assert text.startswith("".join(chunks)) if stopped else "".join(chunks) == text
    assert not any(stop in "".join(chunks) for stop in stops)
