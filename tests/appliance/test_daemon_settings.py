import json

import pytest

from appliance.settings.daemon import MASK, VARIABLES, DaemonSettings, change_settings, read_settings
from engine.errors import MoeboxError

SECRETS = {"hf_token": "hf_secret", "hub_proxy": "http://me:secret@127.0.0.1:3128"}


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable.name, raising=False)


def test_a_form_that_is_sent_back_as_it_was_shown_keeps_its_secrets(home):
    saved = change_settings(home, SECRETS | {"hf_endpoint": " https://mirror.example/hf/ ", "allowed_hosts": "A.b, c"})
    assert (saved.hf_endpoint, saved.allowed_hosts) == ("https://mirror.example/hf", ("a.b", "c"))
    assert "secret" not in repr(saved) + saved.masked().model_dump_json()
    assert saved.masked().hub_proxy == f"http://{MASK}@127.0.0.1:3128"
    assert change_settings(home, saved.masked().model_dump()) == saved == read_settings(home)
    assert (home.path / "settings.json").stat().st_mode & 0o777 == 0o600
    assert change_settings(home, dict.fromkeys(VARIABLES, "")) == DaemonSettings()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hf_endpoint": "mirror.example"}, "like https://"),
        ({"hf_endpoint": "https://mirror.example:99999"}, "out of range"),
        ({"hf_token": "a secret"}, "no spaces"),
        ({"hub_proxy": "me:secret@proxy"}, "like http://"),
        ({"hub_proxy": "http://me:secret#1@proxy"}, "%23"),
        ({"hub_proxy": f"http://{MASK}@another"}, "type the secret again"),
        ({"allowed_hosts": "https://llm.example"}, "with no port"),
        ({"allowed_hosts": ["a"] * 257}, "at most 256"),
        ({"cors_origins": "https://app.example/page"}, "like https://"),
        ({"trusted_proxies": ["nginx"]}, "like 127.0.0.1"),
        ({"mirror": "x"}, "hf_endpoint"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_changes_nothing_and_quotes_no_secret(home, change, words):
    before = change_settings(home, SECRETS)
    with pytest.raises(MoeboxError, match=words) as refusal:
        change_settings(home, {"modelscope_token": "new"} | change)
    assert "a secret'" not in str(refusal.value) and ":secret" not in str(refusal.value)
    assert read_settings(home) == before


def test_a_variable_fixes_its_setting_and_is_never_saved(home, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "outside")
    monkeypatch.setenv("HF_ENDPOINT", "")
    assert change_settings(home, {"hf_token": MASK, "hf_endpoint": "http://mirror"}).hf_token == "outside"
    assert json.loads((home.path / "settings.json").read_text()) == {"hf_endpoint": "http://mirror"}
    with pytest.raises(MoeboxError, match="fixed by HF_TOKEN"):
        change_settings(home, {"hf_token": "inside"})
    monkeypatch.setenv("MOEBOX_TRUSTED_PROXIES", "nginx")
    with pytest.raises(MoeboxError, match="MOEBOX_TRUSTED_PROXIES cannot be 'nginx'"):
        read_settings(home)


def test_the_file_may_be_edited_by_hand(home):
    file = home.path / "settings.json"
    file.write_bytes(b'\xef\xbb\xbf{\r\n"allowed_hosts": ["llm.example"]\r\n}\r\n')
    assert read_settings(home).allowed_hosts == ("llm.example",)
    for text, words in (("{", "not JSON"), ("[]", "its shape"), ('{"warp": 9}', "warp.*upgrade")):
        file.write_text(text)
        with pytest.raises(MoeboxError, match=words):
            read_settings(home)


def test_the_command_shows_and_changes_them(fake_daemon):
    shown = fake_daemon.call("config", "allowed-hosts=a.example,b.example").stdout
    assert "a.example,b.example" in shown and "HF_TOKEN" in shown and "hf_secret" not in shown
    assert "fixed by HF_TOKEN" in fake_daemon.call("config", "hf_token=other").stderr
    assert "hf_pasted" not in fake_daemon.call("config", "hf_pasted").stderr
    cleared = fake_daemon.call("config", "allowed_hosts=", "modelscope_token=", "--json")
    assert json.loads(cleared.stdout)["values"]["allowed_hosts"] == []
