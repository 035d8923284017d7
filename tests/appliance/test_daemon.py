"""`moebox up` and its clients, as a user runs them."""

import itertools
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from engine.settings import Settings
from tests.support import fake_worker
from tests.support.daemon import (
    MOEBOX,
    call_cli,
    children_of,
    environment,
    is_running,
    running_daemon,
    wait_for,
)
from tests.support.disks import snapshot
from tests.support.hub import PREFIX, loopback_hub


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(result):
    """The one message that a mistake earns, after any lines of progress."""
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("moebox: ")]
    return message


def test_the_daemon_has_no_code_that_runs_a_model_or_its_template():
    code = "import sys, appliance.cli.daemon; print(*sys.modules)"
    modules = succeeds(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)).split()
    assert "appliance.services" in modules
    assert not {"torch", "engine.backends.cpu.backend", "engine.text.template", "engine.text.sandbox"} & set(modules)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["lss"], "did you mean `moebox ls`"),
        (["ls"], "no daemon is running"),
        (["start", "m", "--context", "many"], "context cannot be 'many'"),
        (["start", "m", "--chat-template", "gone.jinja"], "cannot read gone.jinja"),
        (["up", "--runtime", "docker"], "--runtime process"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, arguments, words):
    assert words in refusal(call_cli(environment(tmp_path), *arguments))


def test_up_explains_why_it_cannot_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for host in ("127.0.0.1", "localhost", "0.0.0.0"):
            message = refusal(call_cli(environment(tmp_path), "up", "--host", host, "--port", port))
            assert f"port {port} is in use" in message and "--port" in message
    assert not (tmp_path / "moebox.db").exists()
    assert "a full path" in refusal(call_cli(environment("~no-such-user/moebox"), "up"))
    (tmp_path / "file").touch()
    assert "cannot write to the data folder" in refusal(call_cli(environment(tmp_path / "file"), "up", "--port", 0))


@pytest.mark.slow
def test_a_second_daemon_touches_nothing_and_the_port_is_free_as_soon_as_the_first_is_killed(tmp_path, gguf_file):
    def daemon(port=0):
        return running_daemon(tmp_path / "home", moebox=fake_worker.MOEBOX, port=port, **fake_worker.IMPORT_PATH)

    (tmp_path / "link").symlink_to("home")
    with daemon() as first:
        succeeds(first.call("pull", gguf_file, "--name", "good"))
        succeeds(first.call("start", "good"))
        port, workers = first.http.base_url.port, children_of(first.process.pid)
        first.process.send_signal(signal.SIGSTOP)  # so that any change is the second's
        try:
            for _ in ("with its lock file", "and after someone has deleted that"):
                before = snapshot(first.home)
                for home, command in itertools.product(("home", "link"), (("up", "--port", port), ("down",))):
                    message = refusal(call_cli(environment(tmp_path / home), *command))
                    assert f"another daemon is using {tmp_path / home} (at {first.url})" in message
                assert snapshot(first.home) == before
                (first.home / "daemon.lock").unlink(missing_ok=True)
        finally:
            first.process.send_signal(signal.SIGCONT)
        assert first.http.post("/v1/completions", json={"model": "good"}).is_success
        assert children_of(first.process.pid) == workers
        first.process.kill()
        first.process.wait()
        with daemon(port) as second:
            assert second.http.post("/v1/completions", json={"model": "good"}).is_success


def test_a_client_finds_the_daemon_past_any_proxy_and_needs_its_key(tmp_path, fake_daemon, hub):
    env = environment(tmp_path, MOEBOX_URL=f"{fake_daemon.url}/", HTTP_PROXY=hub.url, NO_PROXY="", no_proxy="")
    assert "set MOEBOX_API_KEY" in refusal(call_cli(env, "ls"))
    assert "the key is wrong" in refusal(call_cli(env | {"MOEBOX_API_KEY": "wrong"}, "ls"))
    assert not hub.seen


def test_start_fails_with_the_workers_cause(fake_daemon, gguf_file):
    succeeds(fake_daemon.cli("pull", gguf_file.name, "--name", "refuses", cwd=gguf_file.parent))
    assert refusal(fake_daemon.cli("start", "refuses")) == "moebox: the weights are wrong: mend them"
    succeeds(fake_daemon.call("rm", "refuses"))


@pytest.mark.slow
def test_a_killed_daemon_takes_its_workers_and_the_next_resumes_all(tmp_path, hub, gguf_file):
    def daemon():
        return running_daemon(tmp_path / "home", moebox=fake_worker.MOEBOX, **fake_worker.IMPORT_PATH)

    def states(daemon):
        return {model["name"]: model["state"] for model in daemon.http.get("/api/v1/models").json()}

    weights = gguf_file.read_bytes()
    hub.repos["org/tiny"], hub.faults = {"tiny.gguf": weights}, [None, "stall"]
    with daemon() as first:
        first.http.post("/api/v1/models", json={"source": str(gguf_file), "name": "stubborn"})
        wait_for(lambda: first.http.post("/api/v1/models/stubborn/start").is_success)
        first.http.post("/api/v1/models", json={"source": "org/tiny"})
        wait_for(lambda: first.http.get("/api/v1/jobs").json()[-1]["progress"]["done_bytes"] == len(weights) // 2)
        wait_for(lambda: states(first) == {"stubborn": "ready"})
        (worker,) = children_of(first.process.pid)
        first.process.kill()
        wait_for(lambda: not is_running(worker))
    with daemon() as second:
        assert second.key == first.key
        wait_for(lambda: states(second) == {"stubborn": "ready", "tiny": "stopped"})
        assert Path(second.http.get("/api/v1/models/tiny").json()["path"]).read_bytes() == weights
        assert not hub.ranges("tiny.gguf")[-1].startswith("bytes=0-")
        (worker,) = children_of(second.process.pid)
        with second.http.stream("GET", "/api/v1/logs/tiny?follow=true"):
            second.process.send_signal(signal.SIGINT)
            assert second.process.wait(60) == 0
        assert not is_running(worker) and "Traceback" not in second.output()


@pytest.mark.slow
def test_from_a_hub_through_a_proxy_to_a_chat_that_needs_neither(tmp_path, hub, checkpoint_folder):
    hub.add_folder("org/tiny", checkpoint_folder)
    template = tmp_path / "chat.jinja"
    template.write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n.")
    proxied = {"HTTP_PROXY": hub.url.removesuffix(PREFIX), "NO_PROXY": "", "no_proxy": ""}
    # The endpoint is empty: the model can come only through the proxy, and the chat only past it.
    with loopback_hub() as empty, running_daemon(tmp_path / "home", HF_ENDPOINT=empty.url, **proxied) as daemon:
        assert daemon.url in daemon.output() and daemon.key not in daemon.output()
        assert (daemon.home.stat().st_mode & 0o777, (daemon.home / "admin.key").stat().st_mode & 0o777) == (
            0o700,
            0o600,
        )
        assert "org/tiny:Q8_0" in succeeds(daemon.call("pull", "org/tiny"))
        assert hub.seen and all(each.is_proxied for each in hub.seen)
        hub.repos.clear()
        hub.seen.clear()
        succeeds(daemon.call("start", "org/tiny", "--context", 256, "--chat-template", template))
        succeeds(daemon.call("start", "tiny", "--threads", 1))
        (model,) = json.loads(succeeds(daemon.call("ls", "--json")))
        assert (model["name"], model["state"]) == ("tiny", "ready")
        assert model["size_bytes"] == Path(model["path"]).stat().st_size
        settings = Settings(context=256, threads=1, chat_template="{{ messages[0].content }}\n.")
        assert Settings(**model["settings"]) == settings

        with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=daemon.key) as sdk:
            ask = {"model": "tiny", "messages": [{"role": "user", "content": "My secret"}]}
            ask |= {"max_tokens": 12, "temperature": 0}
            whole = sdk.chat.completions.create(**ask).choices[0].message.content
            chunks = sdk.chat.completions.create(**ask, stream=True)
            assert whole and "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == whole

        mapped = Path(f"/proc/{daemon.process.pid}/maps").read_text()
        assert "libtorch" not in mapped and ".gguf" not in mapped

        with subprocess.Popen([*MOEBOX, "logs", "tiny", "-f"], env=daemon.env, stdout=subprocess.PIPE) as follower:
            assert b"starting" in follower.stdout.readline()
            assert succeeds(daemon.call("stop", "tiny")) == "tiny is stopped.\n"
            assert not children_of(daemon.process.pid)
            assert any(line.endswith(b"stopped\n") for line in follower.stdout)
            assert "My secret" not in succeeds(daemon.call("logs", "tiny"))
            succeeds(daemon.call("rm", "tiny"))
            assert follower.wait(60) == 0
        assert not hub.seen and not empty.seen
        assert {path.parent.name for path in daemon.home.glob("*/*")} <= {"probes"}  # an idle machine keeps its probe
