"""Every protocol, read by its official SDK. The model is a script, so that a test can choose its words."""

import json
import math
from dataclasses import replace

import anthropic
import openai
import pytest

from engine.server.generation import choice, reply
from engine.text import dialect
from engine.text.replies import granite
from tests.support import agents
from tests.support.replies import EDIT, HERMES
from tests.support.scripted import HELLO, NAN, error_of, started

CALL = '<tool_call>{"name": "edit", "arguments": {"path": "é", "line": 7}}</tool_call>'
ARGUMENTS = {"path": "é", "line": 7}
FUNCTION = {"name": EDIT.name, "description": EDIT.description, "parameters": EDIT.parameters}
ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}

every_protocol = pytest.mark.parametrize("protocol", ROUTES)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def shared():
    with started(chat_template=HERMES, context=8192) as server:
        strict = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        server.openai = openai.OpenAI(base_url=f"{server.http.base_url}/v1", **strict)
        server.anthropic = anthropic.Anthropic(base_url=str(server.http.base_url), timeout=60, **strict)
        yield server


@pytest.fixture
def server(shared):
    shared.script.__init__()
    return shared


def ask(server, protocol, stream, said, *, limit=999, **fields):
    """The reasoning, the text, the calls and why it ended, as the protocol's SDK puts them together."""
    server.script.tokens = iter(server.spell(said) if isinstance(said, str) else said)
    fields["model"] = "tiny"
    if protocol == "chat":
        fields |= {"messages": HELLO, "max_tokens": limit, "tools": [{"type": "function", "function": FUNCTION}]}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in server.openai.chat.completions.create(stream=True, **fields):
                state.handle_chunk(chunk)
        whole = state.current_completion_snapshot if stream else server.openai.chat.completions.create(**fields)
        message = whole.choices[0].message
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        return getattr(message, "reasoning_content", ""), message.content or "", calls, whole.choices[0].finish_reason
    if protocol == "responses":
        fields |= {"input": "Hello", "max_output_tokens": limit, "tools": [{"type": "function", **FUNCTION}]}
        if stream:
            with server.openai.responses.stream(**fields) as flow:
                events = list(flow)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert (
                "".join(e.delta for e in events if e.type == "response.output_text.delta")
                == events[-1].response.output_text
            )
        whole = events[-1].response if stream else server.openai.responses.create(**fields)
        reasoning = "".join(item.content[0].text for item in whole.output if item.type == "reasoning")
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in whole.output if i.type == "function_call"]
        return reasoning, whole.output_text, calls, whole.status
    fields |= {"messages": HELLO, "max_tokens": limit, "tools": [{"name": "edit", "input_schema": EDIT.parameters}]}
    if stream:
        with server.anthropic.messages.stream(**fields) as flow:
            whole = flow.get_final_message()
    else:
        whole = server.anthropic.messages.create(**fields)
    reasoning, text = (
        "".join(getattr(b, kind) for b in whole.content if b.type == kind) for kind in ("thinking", "text")
    )
    return reasoning, text, [(b.id, b.name, b.input) for b in whole.content if b.type == "tool_use"], whole.stop_reason


def prompt_of(server, path, **fields):
    """The text that the template wrote."""
    seen = []
    template = server.service.require_ready()[0].template
    with pytest.MonkeyPatch.context() as patch:
        render = template.render
        patch.setattr(template, "render", lambda *args, **kwargs: seen.append(render(*args, **kwargs)) or seen[-1])
        response = server.http.post(path, json=fields)
    assert response.status_code == 200, response.text
    return seen[-1]


@every_protocol
@both_ways
def test_reasoning_text_and_two_calls(server, protocol, stream):
    reasoning, text, calls, reason = ask(server, protocol, stream, f"<think>\nHm.\n</think>\n\nSure.\n{CALL}\n{CALL}")
    assert (reasoning, text, [call[1:] for call in calls]) == ("Hm.", "Sure.", [("edit", ARGUMENTS)] * 2)
    assert calls[0][0] != calls[1][0]
    assert reason == {"chat": "tool_calls", "responses": "completed", "messages": "tool_use"}[protocol]


@pytest.mark.parametrize(
    ("protocol", "on", "off"),
    [
        ("chat", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ("chat", *({"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}} for on in (True, False))),
        ("responses", {"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}}),
        ("messages", {"thinking": {"type": "adaptive"}}, {"thinking": {"type": "disabled"}}),
    ],
)
def test_a_request_opens_the_think_tag_or_not(server, protocol, on, off):
    assert ask(server, protocol, True, "x</think>y", **on)[:2] == ("x", "y")
    assert ask(server, protocol, True, "y", **off)[:2] == ("", "y")


def test_the_settings_are_defaults_that_a_request_overrides():
    with started(reasoning="on", max_new_tokens=11) as server:
        server.script.tokens = iter(server.spell("x</think>yzabc"))
        assert server.answer()[:2] == ("yz", "length")
        assert server.answer(reasoning_effort="none", max_tokens=2)[0] == "ab"


@pytest.mark.parametrize(
    ("protocol", "single"),
    [
        ("chat", {"parallel_tool_calls": False}),
        ("responses", {"parallel_tool_calls": False}),
        ("messages", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_one_call_or_none(server, protocol, single):
    assert len(ask(server, protocol, False, CALL * 2, **single)[2]) == 1
    none = {"type": "none"} if protocol == "messages" else "none"
    _, text, calls, _ = ask(server, protocol, False, CALL, tool_choice=none)
    assert (text[:10], "<tool_call>" in text, calls) == ("<tool_call", False, [])


def test_a_stop_string_spares_the_reasoning_and_is_named(server):
    server.script.tokens = iter(server.spell("<think>END</think>aENDb"))
    message = server.anthropic.messages.create(model="tiny", messages=HELLO, max_tokens=99, stop_sequences=["END"])
    assert (message.content[0].thinking, message.content[1].text) == ("END", "a")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")


def test_a_marker_that_is_a_control_token_is_parsed_and_never_shown(monkeypatch):
    marked = replace(granite.FORMAT, signs=(), opener="<|im_start|>")
    monkeypatch.setattr(dialect, "CALL_FORMATS", (marked,))
    with started(chat_template="{{ tools }}", context=1024) as server:
        marker = server.tokenizer.encode(marked.opener, add_special=False)
        for said, content in (('[{"name": "edit"}]', None), ("[{", "[{")):
            server.script.tokens = iter(marker + server.spell(said))
            message = server.ask(tools=[{"function": FUNCTION}]).json()["choices"][0]["message"]
            assert (message["content"], "tool_calls" in message) == (content, content is None)


@both_ways
def test_custom_and_namespaced_tools_come_back_as_they_were_declared(server, stream):
    said = '<tool_call>{"name": "apply_patch", "arguments": {"input": "+a"}}</tool_call>'
    said += '<tool_call>{"name": "mcp__docs__find"}</tool_call>'
    server.script.tokens = iter(server.spell(said))
    answer = server.openai.responses.create(model="tiny", input="Hi", tools=agents.CODEX_TOOLS, stream=stream)
    patch, find = (list(answer)[-1].response if stream else answer).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "+a")
    assert (find.type, find.namespace, find.name) == ("function_call", "mcp__docs", "find")
    prompt = prompt_of(server, "/v1/responses", input=[*HELLO, patch.model_dump(), find.model_dump()])
    assert '"arguments": {"input": "+a"}' in prompt
    assert '"mcp__docs__find"' in prompt


def test_one_conversation_gives_one_prompt_in_every_protocol(server):
    call = {"id": "1", "type": "function", "function": {"name": "edit", "arguments": json.dumps(ARGUMENTS)}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Sure.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ]
    items = [
        *HELLO,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Sure."}]},
        {"type": "function_call", "call_id": "1", **call["function"]},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Sure."},
        {"type": "tool_use", "id": "1", "name": "edit", "input": ARGUMENTS},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Done."}]}
    messages = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    prompt = prompt_of(server, ROUTES["chat"], messages=chat)
    assert '<think>Hm.</think>Sure.<tool_call>\n{"name": "edit", "arguments": {"path": "é", "line": 7}}' in prompt
    assert prompt_of(server, ROUTES["responses"], input=items, instructions="Be brief.") == prompt
    assert prompt_of(server, ROUTES["messages"], messages=messages, system="Be brief.", max_tokens=1) == prompt
    count = server.anthropic.messages.count_tokens(model="tiny", messages=messages, system="Be brief.")
    assert count.input_tokens == len(server.tokenizer.encode(prompt, add_special=False))


@pytest.mark.parametrize("session", [agents.codex, agents.claude_code, agents.open_webui])
def test_an_agents_later_turns_are_cached(server, session):
    name = {agents.codex: "shell", agents.claude_code: "Bash"}.get(session)
    said = f'<tool_call>\n{{"name": "{name}", "arguments": {{"command": "ls"}}}}\n</tool_call>'
    server.script.tokens = iter(server.tokenizer.encode(said, add_special=False))
    _, *later = session(server.anthropic if session is agents.claude_code else server.openai, "tiny")
    assert min(later) > 0.9


@both_ways
@pytest.mark.filterwarnings("ignore:deprecated")
def test_choices_and_logprobs(stream):
    with started(real=True) as server:
        sdk = openai.OpenAI(base_url=f"{server.http.base_url}/v1", api_key="none")
        fields = {"model": "tiny", "max_tokens": 5, "logit_bias": dict.fromkeys(server.spell("abcdefgh"), 100)}

        def chats(**more):
            answer = sdk.chat.completions.create(
                messages=HELLO, logprobs=True, top_logprobs=2, stream=stream, **fields, **more
            )
            choices = [
                choice for each in (answer if stream else [answer]) for choice in each.choices if choice.logprobs
            ]
            return [[entry for c in choices if c.index == n for entry in c.logprobs.content] for n in range(more["n"])]

        def text(entries):
            return "".join(entry.token for entry in entries)

        first, second = chats(n=2, seed=0)
        assert text(first) != text(second)
        assert [text(first), text(second)] == [text(*chats(n=1, seed=seed)) for seed in (0, 1)]
        for entry in first:
            assert -math.inf < entry.logprob <= entry.top_logprobs[0].logprob < 0
            assert (len(entry.top_logprobs), bytes(entry.bytes)) == (2, entry.token.encode())
        whole = sdk.completions.create(prompt="Hi", logprobs=0, n=2, **fields)
        logprobs = whole.choices[1].logprobs
        assert (logprobs.tokens, logprobs.text_offset) == (list(whole.choices[1].text), [0, 1, 2, 3, 4])
        assert whole.usage.completion_tokens == 10


@every_protocol
@both_ways
def test_a_failure_midway_raises_in_the_sdk(server, protocol, stream):
    with pytest.raises((openai.APIError, anthropic.APIError), match="NaN"):
        ask(server, protocol, stream, [*server.spell("a"), NAN])


@pytest.mark.parametrize(("path", "sign"), [("/v1/messages", "ping"), ("/v1/responses", "response.in_progress")])
def test_keep_alives_are_each_protocols_own(server, monkeypatch, path, sign):
    monkeypatch.setattr(reply, "HEARTBEAT_SECONDS", 0.01)
    server.script.gate.clear()
    body = {"stream": True} | ({"input": "Hi"} if "responses" in path else {"messages": HELLO, "max_tokens": 1})
    with server.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        assert all(f"event: {sign}" in lines for _ in range(2))
        server.script.gate.set()
        assert any("timings" in line for line in lines)


def test_a_keep_alive_amid_a_response_holds_its_output_so_far(server, monkeypatch):
    monkeypatch.setattr(reply, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(choice, "SEND_SECONDS", 0)

    def pausing():
        yield from server.spell("<think>Hm.</think>Su")
        server.script.gate.clear()
        yield from server.spell("re")

    server.script.tokens, text = pausing(), ""
    for event in server.openai.responses.create(model="tiny", input="Hi", stream=True):
        text += event.delta if event.type == "response.output_text.delta" else ""
        if event.type == "response.in_progress" and text == "Sur":
            so_far = [item.content[0].text for item in event.response.output]
            server.script.gate.set()
    assert (so_far, text) == (["Hm.", "Sur"], "Sure")


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "'image', in messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "content[0].tool_use_id is missing"),
        ({"messages": [{"role": "user", "content": [7]}]}, "messages[0].content[0] is not valid"),
        ({"messages": [{"role": "user", "content": []}]}, "messages is not valid"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is missing"),
        ({"tools": [{"name": "f", "input_schema": {}}] * 2}, "a name of its own"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "a function named 'f'"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}}, "cannot be enforced"),
        ({"system": "~" * 9000}, "prompt is too long"),
    ],
)
def test_anthropics_errors(server, fields, words):
    response = server.http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 1} | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"input": [{"type": "function_call", "call_id": "1", "arguments": "{}"}]}, "input[0].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ],
)
def test_the_errors_of_responses(server, fields, param):
    assert error_of(server.http.post("/v1/responses", json={"input": "Hi"} | fields), 400)["param"] == param


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("chat", {"guided_choice": ["yes", "no"]}),
        ("chat", {"thinking": {"type": "disabled"}}),
        ("chat", {"system": "Be brief."}),
        ("responses", {"max_tokens": 5}),
        ("responses", {"response_format": {"type": "json_object"}}),
        ("responses", {"grammar": "root ::= x"}),
        ("messages", {"stop": ["END"]}),
        ("messages", {"n": 2}),
    ],
    ids=str,
)
def test_a_field_of_another_route_or_engine_is_not_ignored(server, protocol, fields):
    body = {"input": "Hi"} if protocol == "responses" else {"messages": HELLO, "max_tokens": 1}
    response = server.http.post(ROUTES[protocol], json=body | fields)
    assert response.status_code == 400
    assert f"does not support {next(iter(fields))} on this route" in response.json()["error"]["message"]


def test_a_number_that_no_reply_could_repeat_is_refused(server):
    body = '{"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}]}'
    assert error_of(server.http.post("/v1/responses", content=body), 400)["code"] == "invalid_json"
