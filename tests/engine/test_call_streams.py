"""Calls as each protocol streams them, read by its official SDK."""

import json

import pytest

from engine.server.generation import choice
from engine.server.generation.reply import BROKEN_CALL
from tests.engine.test_protocols import CALL, FUNCTION, ROUTES, ask, both_ways, every_protocol, server, shared
from tests.support import agents
from tests.support.scripted import HELLO, error_of

__all__ = ["server", "shared"]  # fixtures

BODIES = {
    "chat": {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]},
    "responses": {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
    "messages": {"messages": HELLO, "tools": [{"name": "edit", "input_schema": FUNCTION["parameters"]}]},
}
HALF = '<tool_call>{"name": "edit", "arguments": {"line": 7, "path": "a'


def body_of(protocol, limit=999):
    return BODIES[protocol] | {"max_output_tokens" if protocol == "responses" else "max_tokens": limit}


def events_of(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def arguments_in(event):
    if calls := event.get("choices", [{}])[0].get("delta", {}).get("tool_calls"):
        return calls[0]["function"]["arguments"]
    if event.get("type") in ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta"):
        return event["delta"]
    return event["delta"].get("partial_json", "") if event.get("type") == "content_block_delta" else ""


@every_protocol
def test_a_client_has_all_that_was_written_before_the_next_token_is(server, protocol, monkeypatch):
    monkeypatch.setattr(choice, "SEND_SECONDS", 0)

    def pausing():
        yield from server.spell(HALF[:-1])
        server.script.gate.clear()
        yield from server.spell('a"}}</tool_call>')

    server.script.tokens, seen, text = pausing(), "", ""
    with server.http.stream("POST", ROUTES[protocol], json=body_of(protocol) | {"stream": True}) as response:
        for event in events_of(response.iter_lines()):
            seen += json.dumps(event.get("item", event.get("content_block", event.get("choices"))))
            text += arguments_in(event)
            if text == '{"line": 7, "path": "a':
                assert '"name": "edit"' in seen
                server.script.gate.set()
    assert json.loads(text) == {"line": 7, "path": "a"}


@every_protocol
@pytest.mark.parametrize(
    ("said", "spare"), [(HALF + 'b"}}', 0), (HALF, 99), (HALF + '" b"}}</tool_call>', 99)], ids=["limit", "end", "slip"]
)
def test_a_broken_call_ends_the_reply_and_is_never_whole(server, protocol, said, spare):
    def answer(stream):
        server.script.tokens = iter(server.spell(CALL + said))
        body = body_of(protocol, len(server.spell(CALL + HALF)) + spare) | {"stream": stream}
        return server.http.post(ROUTES[protocol], json=body)

    whole, events = answer(False).json(), list(events_of(answer(True).iter_lines()))
    first = json.dumps({"path": "é", "line": 7}, ensure_ascii=False)
    half = '{"line": 7, "path": "a' + '"' * said.endswith(">")
    assert "".join(map(arguments_in, events)) == first + half
    assert whole["warnings"] == [BROKEN_CALL]
    kinds = [event.get("type") for event in events]
    if protocol == "chat":
        assert [call["function"]["arguments"] for call in whole["choices"][0]["message"]["tool_calls"]] == [first, half]
        assert whole["choices"][0]["finish_reason"] == events[-1]["choices"][0]["finish_reason"] == "length"
    elif protocol == "responses":
        for response in (whole, events[-1]["response"]):
            items = [(item["status"], item["arguments"]) for item in response["output"]]
            assert items == [("completed", first), ("incomplete", half)]
            assert response["status"] == ("completed" if spare else "incomplete")
        assert kinds.count("response.output_item.done") == (2 if spare else 1)
        assert kinds.count("response.function_call_arguments.done") == 1
    else:
        assert [block["input"] for block in whole["content"]] == [json.loads(first)]
        assert whole["stop_reason"] == events[-2]["delta"]["stop_reason"] == "max_tokens"
        assert kinds.count("content_block_stop") == 1


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_custom_tools_input_streams_as_plain_text_and_half_of_it_is_not_kept(server, is_whole):
    text = '+"é"\\\n'
    said = f'<tool_call>{{"name": "apply_patch", "arguments": {{"input": {json.dumps(text)}'
    server.script.tokens = iter(server.spell(said + "}}" * is_whole))
    events = list(server.openai.responses.create(model="tiny", input="Hi", tools=agents.CODEX_TOOLS, stream=True))
    assert [event.delta for event in events if event.type.endswith("input.delta")] == list(text)
    assert events[-1].response.output[0].input == text * is_whole


@every_protocol
@both_ways
def test_a_call_to_a_tool_that_was_not_offered(server, protocol, stream):
    _, text, calls, reason = ask(server, protocol, stream, '<tool_call>{"name":"g","arguments":{}}</tool_call>')
    assert (text, [call[1:] for call in calls]) == ("", [("g", {})])
    assert reason in ("tool_calls", "completed", "tool_use")


@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}, {"type": "banana"}])
def test_a_tool_that_cannot_be_enforced_leaves_the_others_enforced(server, schema):
    odd = {"function": {"name": "odd", "parameters": {"properties": {"a": schema}, "required": ["a"]}}}

    def answer(said, *tools):
        server.script.tokens = iter(server.tokenizer.encode(f"<tool_call>\n{said}\n</tool_call>", add_special=False))
        return server.ask(tools=tools, tool_choice="required", max_tokens=80, seed=0)

    def calls_in(response):
        return [call["function"] for call in response.json()["choices"][0]["message"]["tool_calls"]]

    free = answer('{"name": "odd", "arguments": {"a": 1}}', odd, {"function": FUNCTION})
    assert calls_in(free) == [{"name": "odd", "arguments": '{"a": 1}'}]
    assert [warning.split(":")[0] for warning in free.json()["warnings"]] == [
        "the arguments of the tool 'odd' are unchecked"
    ]
    bound = answer('{"name": "edit", "arguments": {"line": "x"}}', odd, {"function": FUNCTION})
    assert '"line": "' not in calls_in(bound)[0]["arguments"]
    assert error_of(answer("", odd), 400)["code"] == "invalid_schema"
