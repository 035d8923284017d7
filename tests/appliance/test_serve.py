"""`moebox serve`, and `moebox chat`."""

import contextlib
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import httpx
import openai
import pytest

from tests.support import needs
from tests.support.daemon import MOEBOX, running_daemon, wait_for
from tests.support.models import ROOT, real_gguf
from tests.support.needs import SMOLLM
from tests.support.serving import child, free_port, parrot_gguf, status_of

ONE_THREAD = ("--threads", "1")


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("MOEBOX_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    for name in ("MOEBOX_API_KEY", "MOEBOX_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def parrot(tmp_path):
    return parrot_gguf(tmp_path / "parrot.gguf", "Hi!")


def moebox(*arguments, stdin=b""):
    result = subprocess.run([*MOEBOX, *map(str, arguments)], input=stdin, capture_output=True, timeout=120)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@contextlib.contextmanager
def served(*arguments):
    port = free_port()
    with (
        child(*MOEBOX, "serve", *arguments, "--port", port) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        wait_for(lambda: process.poll() is not None or status_of(http, "/health") == 200)
        yield http
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of completions
def test_the_sdk_against_a_real_model(monkeypatch):
    monkeypatch.setenv("MOEBOX_API_KEY", "secret")
    with served(real_gguf(SMOLLM, "Q8_0"), "--name", "team/smol:q8", "--context", 512, *ONE_THREAD) as http:
        sdk = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="secret", max_retries=0)
        assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("team/smol:q8").id]
        with pytest.raises(openai.AuthenticationError):
            sdk.with_options(api_key="wrong").models.list()
        greedy = {"model": "team/smol:q8", "temperature": 0, "max_tokens": 16}

        def chat(question, **fields):
            return sdk.chat.completions.create(messages=[{"role": "user", "content": question}], **greedy, **fields)

        capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Germany": "Berlin"}
        with ThreadPoolExecutor(len(capitals)) as pool:
            answers = pool.map(lambda country: chat(f"What is the capital of {country}?"), capitals)
        for answer, capital in zip(answers, capitals.values(), strict=True):
            assert capital in answer.choices[0].message.content

        # Both start from the same cache, since a fresh prompt is rounded differently and this reply has a tie.
        first, whole = chat("Name a colour."), chat("Name a colour.")
        *pieces, last = chat("Name a colour.", stream=True, stream_options={"include_usage": True})
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == whole.choices[0].message.content
        assert last.usage.total_tokens == whole.usage.total_tokens
        assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, whole, last)] == [0, 32, 32]
        assert sdk.completions.create(prompt="1, 2, 3, 4,", stop=", 7", **greedy).choices[0].text == " 5, 6"
        with pytest.raises(openai.BadRequestError) as refusal:
            chat("word " * 600)
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("language", ["python", "sh"])
def test_the_examples_in_the_manual(parrot, language):
    examples = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/inference-api.md").read_text(), re.DOTALL)
    (_, start), *clients = examples
    [code] = [code for its_language, code in clients if its_language == language]
    if "curl " in code:
        needs.program("curl", "apt-get install curl")
    with served(*start.replace("model.gguf", str(parrot)).split()[2:], *ONE_THREAD) as http:
        program = sys.executable if language == "python" else "sh"
        code = code.replace(":8471", f":{http.base_url.port}")
        assert "Hi!" in subprocess.run([program, "-c", code], capture_output=True, text=True, check=True).stdout


def test_with_no_key_it_serves_this_machine_only_under_the_name_of_the_file(parrot):
    with served(parrot, *ONE_THREAD) as http:
        assert http.get("/v1/models").json()["data"][0]["id"] == "parrot"
        assert http.get("/v1/models", headers={"Host": "rebound.example"}).status_code == 403


def test_it_will_not_listen_beyond_loopback_without_a_key(tmp_path):
    status, _, message = moebox("serve", tmp_path / "absent.gguf", "--host", "0.0.0.0")
    assert (status, "set MOEBOX_API_KEY" in message) == (2, True)


def test_a_port_in_use_is_reported_before_the_model_is_read(tmp_path):
    (tmp_path / "empty.gguf").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, message = moebox("serve", tmp_path / "empty.gguf", "--port", port)
    assert (status, message.count("\n"), f"port {port} is in use on 127.0.0.1" in message) == (2, 1, True)


def test_a_piped_chat_keeps_the_conversation_and_reads_a_bom_and_crlf_as_clean_text(parrot):
    def prompt_sizes(stdin):
        status, replies, notes = moebox("chat", parrot, *ONE_THREAD, stdin=stdin)
        assert (status, replies) == (0, "Hi!\nHi!\n")
        return [int(size) for size in re.findall(r"read (\d+) tokens at [\d.]+ tokens/s", notes)]

    first, second = prompt_sizes(b"Hello\nHello")
    assert second > 2 * first
    assert prompt_sizes(b"\xef\xbb\xbfHello\r\n\r\nHello\r\n") == [first, second]


@pytest.mark.parametrize(
    ("stdin", "cause"),
    [(b"\xff\n", "not utf-8 text"), (b"x" * 99, "context length is 64 tokens"), (b"~", "NaN")],
    ids=["bytes", "context", "nan"],
)
def test_a_piped_chat_stops_at_an_error(parrot, stdin, cause):
    status, _, message = moebox("chat", parrot, "--context", 64, *ONE_THREAD, stdin=stdin)
    assert (status, message.count("\n"), cause in message) == (2, 1, True)


def test_reasoning_goes_to_stderr(parrot):
    status, replies, notes = moebox("chat", parrot, "--reasoning", "on", *ONE_THREAD, stdin=b"Hello")
    assert (status, replies, "Hi!" in notes) == (0, "\n", True)


def test_a_model_cannot_drive_the_terminal(tmp_path):
    model = parrot_gguf(tmp_path / "parrot.gguf", "\x1b[2J\r\x9b\x07\tok")
    assert moebox("chat", model, *ONE_THREAD, stdin=b"Hello")[1] == "\ufffd[2J\ufffd\ufffd\tok\n"
    template = tmp_path / "template.jinja"
    template.write_text("{{ raise_exception('\x1b[2J') }}")
    assert r"\x1b[2J" in moebox("chat", model, "--chat-template", template, *ONE_THREAD, stdin=b"Hello")[2]


def test_at_a_terminal_the_chat_goes_on_after_ctrl_c_and_after_an_error(tmp_path):
    model = parrot_gguf(tmp_path / "parrot.gguf", "ha", for_ever=True)
    keyboard, terminal = pty.openpty()
    command = (*MOEBOX, "chat", model, "--context", 100_000, *ONE_THREAD)
    with child(*command, stdin=terminal, stdout=PIPE, stderr=PIPE, text=True) as process:
        os.write(keyboard, b"~\nHello\n")
        assert process.stdout.read(3) == "\nha"
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"\x04")
        notes = process.communicate(timeout=60)[1]
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0
    assert re.search(r"NaN.*\n\[stopped\]", notes)


def test_a_chat_with_a_name_goes_through_the_daemon(parrot, tmp_path):
    with running_daemon(tmp_path / "home") as daemon:
        assert daemon.cli("pull", parrot, "--name", "polly").returncode == 0
        assert daemon.call("policy", "polly", "--no-on-demand").returncode == 0
        assert "moebox start polly" in daemon.cli("chat", "polly", input="Hello").stderr
        assert daemon.cli("start", "polly", *ONE_THREAD).returncode == 0
        result = daemon.cli("chat", "polly", input="Hello\nAgain\n~\n")
    assert (result.returncode, result.stdout) == (2, "Hi!\nHi!\n\n")
    assert re.fullmatch(r"(\[read \d+ .* wrote 4 .*\]\n){2}moebox: .*NaN.*\n", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.gguf"], "neither a file nor a model"),
        (["granite"], "no daemon is running"),
        (["granite", "--context", 64], "--context cannot change a model that the daemon runs"),
    ],
)
def test_a_chat_that_cannot_begin(arguments, cause):
    status, _, message = moebox("chat", *arguments)
    assert (status, cause in message) == (2, True)
