"""What the commands make of the paths that people give them."""

import json
import shlex
import shutil

import httpx

from tests.support import ggufs
from tests.support.daemon import MOEBOX, call_cli, environment, run_cli, wait_for
from tests.support.serving import child, free_port, status_of


def test_each_command_says_how_to_convert_a_checkpoint_and_that_works(checkpoint_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(checkpoint_folder, tmp_path / "Ann's model")
    env, weights = environment(tmp_path / "home"), folder / "model.safetensors"
    commands = [("serve", folder, "--port", 0), ("chat", weights), ("bench", weights), ("perplexity", folder, __file__)]
    ((status, command),) = {
        (result.returncode, result.stderr.partition("convert it with ")[2])
        for result in (call_cli(env, *words) for words in commands)
    }
    program, *words = shlex.split(command)
    assert (status, program) == (2, "moebox")
    assert call_cli(env, *words).returncode == 0

    ggufs.write(folder / "m.gguf", *ggufs.read(tmp_path / words[2]), split_max_tensors=8)
    result = run_cli(env, "bench", folder, "--prompt", 4, "--generate", 0, "--repeat", 1, "--json")
    assert json.loads(result.stdout)["prefill_tps"] > 0


def test_a_shard_with_no_chat_template_is_served_for_completions(gguf_file, tmp_path):
    keys, tensors = ggufs.read(gguf_file)
    del keys["tokenizer.chat_template"]
    ggufs.write(tmp_path / "base.gguf", keys, tensors, split_max_tensors=8)
    shard, port = max(tmp_path.iterdir()), free_port()
    with (
        child(*MOEBOX, "serve", shard, "--port", port, env=environment(tmp_path / "home")) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        wait_for(lambda: server.poll() is not None or status_of(http, "/health") == 200)
        assert http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).json()["model"] == "base"
        chat = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert chat.status_code == 400 and "--chat-template" in chat.json()["error"]["message"]


def test_pull_prints_the_converters_notes(fake_daemon, checkpoint_folder, tmp_path):
    folder = shutil.copytree(checkpoint_folder, tmp_path / "no-template")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    result = fake_daemon.call("pull", folder)
    assert fake_daemon.call("rm", folder.name).returncode == result.returncode == 0
    assert any(line.startswith("warning:") and "chat template" in line for line in result.stderr.splitlines())
    assert "chat template" in fake_daemon.output()
