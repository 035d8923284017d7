"""What the commands make of the paths that people give them."""

import json
import shlex
import shutil

from tests.support import ggufs
from tests.support.daemon import environment, run_cli


def test_each_command_says_how_to_convert_a_checkpoint_and_that_works(checkpoint_folder, tmp_path):
    folder = shutil.copytree(checkpoint_folder, tmp_path / "Ann's model")
    env, weights = environment(tmp_path / "home"), folder / "model.safetensors"
    commands = [("serve", folder, "--port", 0), ("chat", weights), ("bench", weights), ("perplexity", folder, __file__)]
    ((status, command),) = {
        (result.returncode, result.stderr.partition("convert it with ")[2])
        for result in (run_cli(env, *words, cwd=tmp_path) for words in commands)
    }
    program, *words = shlex.split(command)
    assert (status, program) == (2, "moebox")
    assert run_cli(env, *words, cwd=tmp_path).returncode == 0

    ggufs.write(folder / "m.gguf", *ggufs.read(tmp_path / words[2]), split_max_tensors=8)
    result = run_cli(env, "bench", folder, "--prompt", 4, "--generate", 0, "--repeat", 1, "--json")
    assert json.loads(result.stdout)["prefill_tps"] > 0


def test_pull_prints_the_converters_notes(fake_daemon, checkpoint_folder, tmp_path):
    folder = shutil.copytree(checkpoint_folder, tmp_path / "no-template")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    result = fake_daemon.cli("pull", folder)
    assert fake_daemon.cli("rm", folder.name).returncode == result.returncode == 0
    assert any(line.startswith("warning:") and "chat template" in line for line in result.stderr.splitlines())
    assert "chat template" in fake_daemon.output()
