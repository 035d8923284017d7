"""The official SDKs against a real model, through the real daemon."""

import json
import re
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support import agents
from tests.support.daemon import running_daemon
from tests.support.models import real_gguf
from tests.support.needs import GRANITE, SMOLLM
from tests.support.replies import HERMES

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = "It is 31 degrees in Paris. Tell me the temperature in plain English, in one sentence."
CITY = {"city": {"type": "string", "enum": ["Paris", "Rome"]}}
SCHEMA = {"type": "object", "properties": CITY, "required": ["city"], "additionalProperties": False}
FUNCTION = {"name": "get_weather", "description": "Gives a city's weather.", "parameters": SCHEMA}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module", params=[SMOLLM, pytest.param(GRANITE, marks=pytest.mark.full)], ids=["smol", "granite"])
def served(request, tmp_path_factory):
    """SmolLM2 was not trained to call tools, so it is given a template and told when to."""
    folder, forced = tmp_path_factory.mktemp("sdks"), request.param == SMOLLM
    (folder / "hermes.jinja").write_text(re.sub("</?think>", "", HERMES))  # nor can it close a think tag
    flags = ("--chat-template", folder / "hermes.jinja") if forced else ()
    with running_daemon(folder / "home") as daemon:
        assert daemon.cli("pull", real_gguf(request.param, "Q8_0"), "--name", "real").returncode == 0
        assert (
            daemon.cli("start", "real", "--context", 4096, "--temperature", 0, "--threads", 1, *flags).returncode == 0
        )
        strict = {"api_key": daemon.key, "max_retries": 0, "timeout": 600, "_strict_response_validation": True}
        yield SimpleNamespace(
            first="required" if forced else "auto",
            second="none" if forced else "auto",
            openai=openai.OpenAI(base_url=f"{daemon.url}/v1", **strict),
            anthropic=anthropic.Anthropic(base_url=daemon.url, **strict),
        )


def test_a_round_trip_in_chat_completions(served):
    fields = {"model": "real", "tools": [{"type": "function", "function": FUNCTION}], "parallel_tool_calls": False}
    create = served.openai.chat.completions.create
    (choice,) = create(messages=QUESTION, tool_choice=served.first, **fields).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    chunks = create(messages=messages, tool_choice=served.second, stream=True, max_tokens=30, **fields)
    assert "31" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_round_trip_in_responses(served):
    fields = {"model": "real", "tools": [{"type": "function", **FUNCTION}], "parallel_tool_calls": False}
    named = {"type": "function", "name": "get_weather"}
    with served.openai.responses.stream(input=QUESTION, tool_choice=named, **fields) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Paris"}
    items = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    response = served.openai.responses.create(input=items, tool_choice=served.second, max_output_tokens=30, **fields)
    assert "31" in response.output_text


def test_a_round_trip_in_messages(served):
    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": SCHEMA}
    fields, sdk = {"model": "real", "tools": [tool]}, served.anthropic.messages
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with sdk.stream(messages=QUESTION, tool_choice=choice, max_tokens=99, **fields) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
    counted = sdk.count_tokens(messages=QUESTION, **fields).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = sdk.create(messages=messages, tool_choice={"type": served.second}, max_tokens=30, **fields)
    assert "31" in second.content[0].text


def test_structured_output(served):
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    chat = served.openai.chat.completions.parse(model="real", messages=asked, response_format=Capital)
    response = served.openai.responses.parse(model="real", input=asked, text_format=Capital)
    message = served.anthropic.messages.parse(model="real", messages=asked, max_tokens=99, output_format=Capital)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == Capital(city="Paris")


def test_the_daemons_errors_are_in_each_protocols_form(served):
    with pytest.raises(openai.NotFoundError) as caught:
        served.openai.responses.create(model="absent", input="Hi")
    assert caught.value.code == "model_not_found"
    with pytest.raises(anthropic.AuthenticationError) as caught:
        served.anthropic.with_options(api_key="wrong").messages.create(model="real", messages=QUESTION, max_tokens=1)
    assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.full
@pytest.mark.parametrize("session", [agents.codex, agents.claude_code, agents.open_webui])
def test_an_agents_later_turns_are_cached(served, session):
    _, *later = session(served.anthropic if session is agents.claude_code else served.openai, "real")
    assert min(later) > 0.9
