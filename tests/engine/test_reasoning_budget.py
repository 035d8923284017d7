"""Reasoning that reaches its budget is closed, and the answer follows."""

import pytest

from engine.text.replies import harmony
from tests.support.replies import HERMES
from tests.support.scripted import HELLO, started


@pytest.fixture(scope="module")
def server():
    with started(chat_template=HERMES) as server:
        yield server


def parts(server, said, **fields):
    """Where `said` has three bars, the model would go on reasoning for as many steps as the closing tag takes."""
    before, _, after = said.partition("|||")
    overruled = server.spell("f") * len(server.tokenizer.encode("</think>", add_special=False))
    server.script.tokens = iter(server.spell(before) + (overruled + server.spell(after) if after else []))
    message = server.ask(**fields).json()["choices"][0]["message"]
    return message.get("reasoning_content"), message["content"]


@pytest.mark.parametrize(
    "name", ["reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"]
)
def test_each_engines_name_for_it(server, name):
    assert parts(server, "abcde|||Hi", reasoning_effort="high", **{name: 5}) == ("abcde", "Hi")


def test_reasoning_that_the_model_opens_or_ends_in_time(server):
    assert parts(server, "<think>abc|||Hi", reasoning_budget=3) == ("abc", "Hi")
    assert parts(server, "<think>abc</think>Hello there", reasoning_budget=12) == ("abc", "Hello there")
    assert parts(server, "<think>abcdef</think>Hi", reasoning_budget=-1) == ("abcdef", "Hi")


def test_a_character_is_finished_first(server):
    assert parts(server, "<think>a你|||Hi", reasoning_budget=2) == ("a你", "Hi")


def test_a_format_binds_the_answer_after_it(server):
    form = {"type": "json_object"}
    assert parts(server, "abc|||{}", think=True, reasoning_budget=3, response_format=form) == ("abc", "{}")


def test_anthropics_budget(server):
    overruled = server.spell("f") * len(server.tokenizer.encode("</think>", add_special=False))
    server.script.tokens = iter(server.spell("abcde") + overruled + server.spell("Hi"))
    body = {"messages": HELLO, "max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 5}}
    thought, answer = server.http.post("/v1/messages", json=body).json()["content"]
    assert (thought["thinking"], answer["text"]) == ("abcde", "Hi")


def test_gpt_oss_may_call_after_it_but_not_go_on_reasoning():
    tags = harmony.ANALYSIS
    with started(chat_template=f"{{# {tags.opener} #}}Hi") as server:
        closer, answer = (server.tokenizer.encode(text, add_special=False) for text in (tags.closer, tags.answer))
        said = [*server.spell(f"{tags.opener}abc"), *closer, *server.spell(tags.opener)]
        server.script.tokens = iter(said + server.spell("f") * len(closer + answer) + server.spell("Hi"))
        message = server.ask(reasoning_budget=3).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("abc", "Hi")
