"""The command line in a careless owner's hands: each mistake exits 2 with one message, and `--help` stays light."""

import io
import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from appliance.cli.main import COMMANDS
from tests.support.daemon import MOEBOX, call_cli, environment, run_cli

HEAVY = {"docker", "flask", "gguf", "httpx", "huggingface_hub", "numpy", "rich.console", "tokenizers", "torch", "yaml"}
HELP_OF_EACH = """
import sys
from appliance.cli.main import main

for words in sys.argv[1:]:
    sys.argv = ["moebox", *words.split(), "--help"]
    main()
print(*sys.modules, file=sys.stderr)
"""


def helped(*commands):
    """The help that was printed, and the modules that were imported."""
    done = subprocess.run([sys.executable, "-c", HELP_OF_EACH, *commands], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, set(done.stderr.split())


def only_message(done):
    assert done.returncode == 2, done.stderr
    (message,) = done.stderr.splitlines()
    assert message.startswith("moebox: ")
    return message


def in_shell(env, line, *arguments):
    """With stdout buffered, as a user's is. "$@" is the command."""
    env = {name: value for name, value in env.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run(["sh", "-c", line, "sh", *MOEBOX, *arguments], env=env, capture_output=True, text=True)


def test_the_overview_imports_no_library(tmp_path):
    overview, modules = helped("")
    assert set(COMMANDS) <= set(overview.split())
    assert not modules & {*HEAVY, "typer", "pydantic"}
    assert call_cli(environment(tmp_path), "--version").stdout == f"moebox {version('moebox')}\n"


def test_no_commands_help_imports_a_heavy_library():
    text, modules = helped(*COMMANDS)
    assert [name for name in COMMANDS if f"Usage: moebox {name} " not in text] == []
    assert not modules & HEAVY


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ls --jsn", "no such option: --jsn (Possible options: --json): see `moebox ls --help`"),
        ("start", "missing argument 'name'"),
        ("ls a b", "extra argument"),
        ("up --port x", "invalid value for '--port': it should be a valid integer"),
        ("up --port", "requires an argument"),
        ("keys ad x", "'ad' is not one of 'ls', 'add'"),
        ("convert a b", "missing option '--type'"),
        ("ls --\x1b[31m" + "x" * 100_000, "\\x1b[31m"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistyped_command_line_gets_one_message(tmp_path, arguments, words):
    message = only_message(call_cli(environment(tmp_path), *arguments.split()))
    assert words in message and len(message) < 400


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8470", "ftp://127.0.0.1", "http://", "http://127.0.0.1:99999", "http://127.0.0.1:x"]
)
def test_an_address_that_is_none_is_named(tmp_path, url):
    assert "is not an address" in only_message(
        call_cli(environment(tmp_path, MOEBOX_URL=url, MOEBOX_API_KEY="k"), "ls")
    )


def test_the_address_for_openai_clients_serves_as_the_daemons(fake_daemon):
    assert call_cli(fake_daemon.env | {"MOEBOX_URL": f"{fake_daemon.url}/v1/"}, "ls").stdout.startswith("NAME")


def test_an_empty_pipe_does_not_clear_a_token(fake_daemon, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert "stdin gave no text" in only_message(fake_daemon.call("config", "modelscope_token=-"))


@pytest.mark.parametrize("arguments", [["--help"], ["ls", "--help"]])
def test_output_that_cannot_be_written(tmp_path, arguments):
    env = environment(tmp_path)
    assert "No space left on device" in only_message(in_shell(env, '"$@" >/dev/full', *arguments))
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as unread:
        done = subprocess.run([*MOEBOX, *arguments], env=env, stdout=unread, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_message_never_goes_to_stdout(tmp_path):
    done = in_shell(environment(tmp_path), '"$@" <&- 2>&-', "lss")
    assert (done.returncode, done.stdout) == (2, "")


def test_a_working_folder_that_was_removed(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    env = environment(tmp_path, FOLDER=str(folder), MOEBOX_HOME="data")
    done = in_shell(env, 'cd "$FOLDER" && rmdir "$FOLDER" && "$@"', "ls")
    assert "the working folder no longer exists" in only_message(done)


def test_a_locale_that_lacks_the_letters_of_a_path(tmp_path):
    (tmp_path / "模型.yaml").write_text("models: []")
    done = run_cli(
        environment(tmp_path, PYTHONIOENCODING="latin-1:surrogateescape"), "apply", "--check", "模型.yaml", cwd=tmp_path
    )
    assert done.returncode == 0 and "\\u6a21\\u578b.yaml has no mistake" in done.stdout, done.stderr


def test_ctrl_c_while_the_daemon_is_silent_prints_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = environment(tmp_path, MOEBOX_URL=f"http://127.0.0.1:{silent.getsockname()[1]}", MOEBOX_API_KEY="key")
        silent.settimeout(120)
        with subprocess.Popen([*MOEBOX, "ls"], env=env, stderr=subprocess.PIPE) as waiting, silent.accept()[0] as call:
            call.recv(1)
            waiting.send_signal(signal.SIGINT)
            assert (waiting.stderr.read(), waiting.wait()) == (b"", 128 + signal.SIGINT)
