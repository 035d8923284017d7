"""Keys and what they use, with a real worker behind a real daemon."""

import contextlib
import json
from http.client import HTTPConnection

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from appliance.services.keys import KeyService
from engine.errors import MoeboxError
from tests.support import fake_worker
from tests.support.daemon import call_cli, environment, running_daemon, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
ASKS = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3, "n": 2},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 3},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_key_is_kept_only_as_a_hash_and_outlives_a_restart_with_its_counts(home, store):
    with contextlib.closing(KeyService(home, store)) as keys:
        made = keys.create(" 小王 laptop ")
        keys.record(keys.identify(made.key), 1, 20, 5)
        before = keys.all()
    assert not any(made.key[-20:].encode() in file.read_bytes() for file in home.path.iterdir() if file.is_file())
    with contextlib.closing(KeyService(home, store)) as keys:
        assert keys.all() == before and before[1].prompt_tokens == 20
        assert keys.identify(made.key).name == "小王 laptop" and keys.identify(made.hint) is None
        keys.revoke(made.name)
    with contextlib.closing(KeyService(home, store)) as keys:
        assert keys.identify(made.key) is None


@pytest.mark.parametrize("name", ["admin", "", "..", "a/b", "a\nb", "<b>", "x" * 65])
def test_a_name_that_is_taken_or_odd_is_refused(home, store, name):
    with contextlib.closing(KeyService(home, store)) as keys, pytest.raises(MoeboxError, match="name"):
        keys.create(name)


def test_a_reset_that_cannot_work_says_why(fake_daemon, tmp_path):
    without_key = {name: value for name, value in fake_daemon.env.items() if name != "MOEBOX_API_KEY"}
    for env, words in (
        (fake_daemon.env, "MOEBOX_API_KEY"),
        (without_key, "MOEBOX_API_KEY"),
        (environment(tmp_path), "not a daemon's data folder"),
    ):
        result = call_cli(env, "keys", "reset-admin")
        assert (result.returncode, result.stdout) == (2, "") and words in result.stderr
    assert "takes a name" in fake_daemon.call("keys", "add").stderr
    assert "cannot be revoked" in fake_daemon.call("keys", "revoke", "admin").stderr
    assert "no key named '..'" in fake_daemon.call("keys", "revoke", "..").stderr


@pytest.mark.slow
def test_a_revoked_keys_stream_ends_with_an_error(tmp_path, gguf_file):
    with running_daemon(tmp_path, moebox=fake_worker.MOEBOX, **fake_worker.IMPORT_PATH) as daemon:
        daemon.call("pull", gguf_file, "--name", "hangs")
        key = daemon.call("keys", "add", "laptop").stdout.strip()
        with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=key, max_retries=0) as sdk:
            stream = sdk.chat.completions.create(model="hangs", messages=HELLO, stream=True)
            daemon.call("keys", "revoke", "laptop")
            with pytest.raises(openai.APIError, match="the key or the session has ended"):
                next(stream)


@pytest.mark.slow
def test_from_a_new_key_through_its_use_and_a_benchmark_to_its_end(tmp_path, gguf_file):
    with running_daemon(tmp_path / "home") as daemon:
        http = daemon.http
        (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
        daemon.call("pull", gguf_file, "--name", "tiny")
        started = daemon.call("start", "tiny", "--threads", 1, "--chat-template", tmp_path / "chat.jinja")
        assert started.returncode == 0, started.stderr
        key = daemon.call("keys", "add", "my app").stdout.strip()
        watcher = daemon.call("keys", "add", "prometheus", "--scope", "metrics").stdout.strip()

        prompt = completion = 0
        for route, ask in ASKS.items():
            ask = ask | {"model": "tiny", "temperature": 0}
            used = http.post(route, json=ask, headers=bearer(key)).json()["usage"]
            streamed = http.post(route, json=ask | {"stream": True}, headers=bearer(key))
            assert streamed.is_success and ": usage" not in streamed.text
            prompt += 2 * (used.get("prompt_tokens") or used["input_tokens"] + used.get("cache_read_input_tokens", 0))
            completion += 2 * (used.get("completion_tokens") or used["output_tokens"])
        counted = {each["name"]: each for each in json.loads(daemon.call("keys", "--json").stdout)}["my app"]
        assert (counted["requests"], counted["prompt_tokens"], counted["completion_tokens"]) == (8, prompt, completion)

        def scrape():
            families = text_string_to_metric_families(http.get("/metrics", headers=bearer(watcher)).text)
            return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

        wait_for(lambda: scrape().get(("moebox_model_generated_tokens_total", "tiny")) == completion)
        metrics = scrape()
        assert metrics["moebox_key_prompt_tokens_total", "my app"] == prompt
        assert metrics["moebox_model_state", "tiny", "ready"] == 1
        assert metrics["moebox_inference_responses_total", "200"] == 8
        assert ("moebox_model_expert_hits_total", "tiny") not in metrics

        wait_for(lambda: http.get("/api/v1/history/tiny").json())
        job_id = http.post("/api/v1/benchmarks/tiny").json()["id"]
        job = wait_for(lambda: (job := http.get(f"/api/v1/jobs/{job_id}").json())["state"] != "running" and job)
        assert job["measured"]["decode_tps"] > 0 and job["predicted"]["decode_tps"] > 0
        busy = wait_for(lambda: [each for each in http.get("/api/v1/history/tiny").json() if each["decode_tps"]])
        later = http.get("/api/v1/history/tiny", params={"since": busy[0]["time"]}).json()
        assert busy[0] not in later

        def generated():
            return scrape()["moebox_model_generated_tokens_total", "tiny"]

        # Sixteen choices that cannot end early outlast the report which shows that they have begun.
        endless = {"model": "tiny", "prompt": "Hello", "n": 16, "logit_bias": {"7": 100}}
        with contextlib.closing(HTTPConnection(daemon.url.removeprefix("http://"))) as leaving:
            leaving.request("POST", "/v1/completions", json.dumps(endless), bearer(key))
            wait_for(lambda: scrape()["moebox_model_running", "tiny"] > 1)
            before = generated()
            wait_for(lambda: generated() > before + 16)
        wait_for(lambda: scrape()["moebox_key_completion_tokens_total", "my app"] > completion)
        assert scrape()["moebox_key_requests_total", "my app"] == 9

        new_key = daemon.call("keys", "reset-admin").stdout.strip()
        statuses = [http.get("/v1/models", headers=bearer(each)).status_code for each in (daemon.key, new_key, key)]
        assert statuses == [401, 200, 200]
        assert daemon.call("keys", "revoke", "my app").returncode == 0
        assert http.get("/v1/models", headers=bearer(key)).status_code == 401
        assert "prometheus" in daemon.call("keys").stdout
        logs = daemon.output() + "".join(file.read_text() for file in daemon.home.rglob("*.log"))
        assert not any(each in logs for each in (daemon.key, new_key, key, watcher))
