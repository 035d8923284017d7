"""What is sent to a hub to be let in, and what is told of its refusal."""

import base64
import json
import logging

import pytest

from appliance.settings.daemon import change_settings
from engine.errors import MoeboxError
from tests.support.hub import loopback_hub

BASIC = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
REASON = "The owner's storage is <b>over</b> its quota"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def guarded(hub, monkeypatch):
    for variable in ("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"):
        monkeypatch.setenv(variable, hub.url.replace("//", "//me:p%40ss@"))


def test_a_password_that_takes_the_tokens_place_says_so(guarded, pull, hub, caplog):
    caplog.set_level(logging.INFO)
    with loopback_hub() as hub.cdn:
        hub.cdn.repos = hub.repos
        job = pull("org/tiny")
    (warning,) = job.warnings
    assert job.state == "done" and "token is not sent" in warning and "password" in warning
    assert {seen.authorization for seen in hub.seen} == {BASIC}
    assert {seen.authorization for seen in hub.cdn.seen} == {None}
    hub.gated_token = "hf_secret"
    failure = pull("org/tiny", "gated").failure
    assert "token is not sent" in failure.cause and "password" in failure.remedy
    assert not any(secret in f"{failure} {warning} {caplog.text}" for secret in ("p%40ss", "p@ss", "hf_secret"))


def test_modelscope_is_sent_both(guarded, pull, hub, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "ms-secret")
    job = pull("modelscope:org/tiny")
    assert (job.state, job.warnings) == ("done", ())
    assert {(seen.authorization, seen.cookie) for seen in hub.seen} == {(BASIC, "m_session_id=ms-secret")}


def test_the_token_of_hf_auth_login_goes_only_where_hf_would_send_it(pull, hub, home, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "hf_login")
    assert pull("org/tiny").state == "done" and {seen.authorization for seen in hub.seen} == {"Bearer hf_login"}
    hub.seen.clear()
    monkeypatch.delenv("HF_ENDPOINT")
    change_settings(home, {"hf_endpoint": hub.url})
    assert pull("org/tiny", "again").state == "done" and {seen.authorization for seen in hub.seen} == {None}


@pytest.mark.parametrize(
    ("ref", "body", "headers"),
    [
        ("org/tiny", "", {"X-Error-Message": REASON}),
        ("org/tiny", json.dumps({"error": REASON}), JSON),
        ("org/tiny", json.dumps({"errors": [{"message": REASON}]}), JSON),
        ("org/tiny", f"{REASON}\n", {"Content-Type": "text/plain"}),
        ("modelscope:org/tiny", json.dumps({"Code": 1, "Message": REASON}), JSON),
    ],
)
@pytest.mark.parametrize("faults", ["api_faults", pytest.param("faults", marks=pytest.mark.slow)])
def test_a_402_is_told_in_the_hubs_own_words(pull, hub, ref, body, headers, faults):
    setattr(hub, faults, [402])
    hub.excuse = body.encode(), headers
    failure = pull(ref).failure
    assert f"HTTP 402: {REASON}" in failure.cause and "spelling" not in failure.remedy


@pytest.mark.parametrize(
    "status", [503, *(pytest.param(each, marks=pytest.mark.slow) for each in (400, 401, 403, 404, 429))]
)
def test_any_status_comes_with_its_reason(pull, library, hub, status):
    hub.excuse = b"", {"X-Error-Message": REASON}
    hub.fault = lambda first: status
    assert REASON in pull("org/tiny").failure.cause
    hub.api_faults = [status] * 9
    assert REASON in pull("org/tiny").failure.cause
    with pytest.raises(MoeboxError, match=REASON):
        library.search("tiny")


def test_modelscopes_reason_may_come_with_a_200(pull, hub):
    hub.api_faults, hub.excuse = [200], (json.dumps({"Data": None, "Message": REASON}).encode(), JSON)
    assert REASON in pull("modelscope:org/tiny").failure.cause


def test_a_reason_is_short_text_with_no_secret(pull, hub):
    hub.api_faults, hub.excuse = [402], (b"hf_secret is \x1b[2J\xff" + b"bad " * 100_000, {})
    cause = pull("org/tiny").failure.cause
    assert "bad bad" in cause and len(cause) < 600 and "\x1b" not in cause and "hf_secret" not in cause
    hub.api_faults, hub.excuse = [402], (b"<html><script>", {"Content-Type": "text/html"})
    assert pull("org/tiny").failure.cause.endswith("(HTTP 402)")
