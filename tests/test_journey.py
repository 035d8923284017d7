"""A new user's whole path, with the real granite model from Hugging Face: the console, then the CLI and the SDK."""

import json

import openai
import pytest

from tests.support import needs
from tests.support.browser import open_console
from tests.support.daemon import running_daemon

pytestmark = pytest.mark.slow

NAME = needs.GRANITE.split("/")[1]
QUESTION = "What is the capital of France? Answer in one word."


def test_from_an_empty_appliance_to_a_chat(tmp_path):
    needs.checkpoint(needs.GRANITE)  # only to learn that the hub can be reached: the daemon downloads its own copy
    with running_daemon(tmp_path) as daemon:
        in_the_console(daemon)
        at_the_command_line(daemon)


def in_the_console(daemon):
    machine = daemon.http.get("/api/v1/machine").json()
    with open_console(daemon.url) as console:
        shown = console.log_in(daemon.key)
        assert machine["machine"]["cpu"]["model"] in shown
        assert machine["profile"]["name"] in shown
        console.download_the_offer()
        console.start_and_chat()
        console.set_sampling(temperature=0, max_tokens=16)
        assert "Paris" in console.ask(QUESTION)[0]
        assert "ready" in console.open_model()
        console.stop_model()


def at_the_command_line(daemon):
    def moebox(*arguments, **options):
        done = daemon.cli(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def states():
        return [(model["name"], model["state"]) for model in json.loads(moebox("ls", "--json"))]

    moebox("pull", needs.GRANITE)
    moebox("start", NAME, "--context", 2048, "--temperature", 0)
    assert states() == [(NAME, "ready")]
    assert "Paris" in moebox("chat", NAME, input=QUESTION)

    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=daemon.key) as client:
        messages = [{"role": "user", "content": QUESTION}]
        chunks = list(client.chat.completions.create(model=NAME, messages=messages, temperature=0, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"

    log = moebox("logs", NAME)
    assert "ready" in log
    assert "France" not in log
    moebox("stop", NAME)
    assert states() == [(NAME, "stopped")]
