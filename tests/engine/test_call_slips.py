"""A slip gives the call that was meant where it has one reading, and no call where it has more."""

import pytest

from engine.text.replies import deepseek, gemma, glm, harmony, hermes, kimi, llama3, minimax, mistral, qwen_xml
from engine.text.replies.format import Tool
from engine.text.replies.parser import State
from engine.text.replies.pieces import Call, Reasoning, Text
from tests.engine.test_reply_formats import CALL, SAMPLES, expecting, fits
from tests.support.replies import Half, parse, parse_however_cut

PROPERTIES = {"a": {"type": "string"}, "b": {"type": "string"}, "c": {"type": "array"}}
F = Tool("f", "", {"type": "object", "properties": PROPERTIES})
X, XY = Call("f", {"a": "x"}), Call("f", {"a": "x", "b": "y"})
A, B = "<parameter=a>\nx\n</parameter>\n", "<parameter=b>\ny\n</parameter>\n"
BARE = f"<function=f>\n{A}</function>"


def qwen(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def read(calls, text, **changes):
    """A broken call is given as its class."""
    pieces = parse_however_cut(expecting(calls, tools={"f": F}, **changes), text)
    return [Half if isinstance(piece, Half) else piece for piece in pieces]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (qwen(f"<parameter=a>\nx\n{B}"), [XY]),
        (qwen(f"<parameter=a>\n{B}"), [Call("f", {"a": "", "b": "y"})]),
        (qwen("<parameter=a>\nx\n"), [X]),
        (qwen("<parameter=a>\nx\n") + "\n" + qwen(A + B), [X, XY]),
        (qwen("<parameter=a>\nx\n") + "\nDone.", [X, Text("Done.")]),
        (qwen(f"<parameter=c>\n['x', True]\n{A}"), [Call("f", {"c": ["x", True], "a": "x"})]),
        (qwen(A + B + A), [XY]),
        (f"<tool_call>\n<function=f>\n{A}</tool_call>", [X]),
        (f"<tool_call>\n{BARE}\n{BARE}\n</tool_call>\n</tool_call>", [X, X]),
        (f"<tool_call>\n{BARE}", [X]),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>', [X]),
        (f"{BARE}\n</tool_call>", [X]),
        (f"Sure.\n\n{BARE}\n</tool_call>", [Text("Sure."), X]),
        (BARE, [X]),
        (f"{BARE}\nDone.", [X, Text("Done.")]),
        (f"As in {BARE}", None),
        (BARE.replace("=f", "=g"), None),
        ("<function=f> is how it begins.", None),
        ("Write <tool_call> first.", None),
        (qwen(A + A.replace("x", "y")), [Half]),
        (qwen(f"{A}and\n{B}"), [Half]),
        (qwen(f"<parameter=a>\nx\n{A}"), [Half]),
        (f"<tool_call>\n<function=f>\n<parameter=a>\nx\n</tool_call>\n{qwen(A)}", [Half]),
        (f"<tool_call>\n<function=f>\n<parameter=a>\nx\n</tool_call>\n{qwen(B)}", [Half]),
        (f"<tool_call>\n<function=f>\n<parameter=a>\nx\n</tool_call>\n{qwen('')}", [Half]),
        (f"<tool_call>\n<function=f>\n{A}{qwen(A.replace('=a', '=z'))}", [Half]),
        (f"<tool_call>\n<function=f>\n{A}", [Half]),
        (f"<tool_call>\n<function=f>\n</function>\n{A}</tool_call>", [Half]),
    ],
)
def test_qwens_xml(text, pieces):
    assert read(qwen_xml.FORMAT, text) == (pieces or [Text(text)])


@pytest.mark.parametrize(
    "value",
    [
        "x <parameter=b>\ny",
        "x\n<parameter=z>\ny",
        "<function>\n  <parameter>x</parameter>\n</function>\n<function/>",
        "x\n</function>\n</tool_call>\ny",
        "\nx\n",
        f"For example:\n{qwen(A + B)}\nThe end.",
        "As in <tool_call><function=g><parameter=z>1</parameter></function></tool_call>.",
        "<function=g> and <parameter=z> are its tags.",
    ],
)
def test_tags_inside_a_closed_value_are_its_text(value):
    assert read(qwen_xml.FORMAT, qwen(f"<parameter=a>\n{value}\n</parameter>\n")) == [Call("f", {"a": value})]


def test_an_xml_file_with_the_formats_own_tags():
    value = '<c>\n  <parameter name="k">v</parameter>\n  <parameter name="j">w</parameter>\n</c>'
    text = f'<invoke name="f">\n<parameter name="a">{value}</parameter>\n<parameter name="b">y</parameter>\n</invoke>'
    assert read(minimax.FORMAT, text) == [Call("f", {"a": value, "b": "y"})]


def test_a_call_that_breaks_before_its_arguments_does_not_pass_for_one_with_none():
    assert parse(expecting(qwen_xml.FORMAT, tools={"f": F}), "<tool_call>\n<function=f>\n") == [Half("f", "{")]


def test_the_limit_does_not_close_a_value():
    (piece,) = parse(expecting(qwen_xml.FORMAT, tools={"f": F}), qwen("<parameter=a>\nx\n"), cut=True)
    assert isinstance(piece, Half)


def test_a_grammar_ends_an_unclosed_value_where_the_parser_does():
    tool = Tool("f", "", {"properties": PROPERTIES | {"b": {"type": "integer"}}})
    expected = expecting(qwen_xml.FORMAT, tools={"f": tool})
    assert fits(qwen(f"<parameter=a>\nx\n{B.replace('y', '7')}"), expected, [tool])
    assert not fits(qwen(f"<parameter=a>\nx\n{B}"), expected, [tool])


def test_a_call_without_its_opener_is_held_to_a_strict_schema():
    tool = Tool("f", "", {"properties": {"a": {"enum": ["x"]}}}, strict=True)
    expected = expecting(qwen_xml.FORMAT, tools={"f": tool})
    for before in ("", " ", "Sure.\n", "Sure.\n  "):
        assert fits(f"{before}{BARE}\n</tool_call>", expected)
        assert not fits(f"{before}{BARE}\n</tool_call>".replace("x", "y"), expected)


def test_a_call_without_its_section_is_held_to_a_strict_schema():
    expected = expecting(kimi.FORMAT, tools={"f": Tool("f", "", {"properties": {"a": {"enum": ["x"]}}}, strict=True)})
    text = f'{kimi.BEGIN}functions.f:0{kimi.ARGUMENTS}{{"a": "x"}}{kimi.END}{kimi.LAST}'
    assert fits(text, expected) and not fits(text.replace("x", "y"), expected)


def test_a_strict_tool_is_not_called_inside_the_reasoning_where_no_grammar_holds():
    expected = expecting(qwen_xml.FORMAT, tools={"f": Tool("f", "", {}, strict=True)}, start=State.REASONING)
    assert parse_however_cut(expected, f"Hm.\n{qwen(A)}\n</think>") == [Reasoning(f"Hm.\n{qwen(A)}")]


def in_hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}\n</tool_call>'


@pytest.mark.parametrize(
    ("calls", "text", "pieces"),
    [
        (glm.FORMAT, "<tool_call>f<arg_key>a</arg_key><arg_value>x</tool_call>", [X]),
        (
            glm.FORMAT,
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x\n<arg_key>b</arg_key>\n<arg_value>y</arg_value></tool_call>",
            [XY],
        ),
        (
            glm.FORMAT,
            "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value>"
            "<tool_call>g<arg_key>z</arg_key><arg_value>y</arg_value></tool_call>",
            [Half],
        ),
        (hermes.FORMAT, in_hermes("null}"), [Call("f", {})]),
        (minimax.FORMAT, '<invoke name="f">\n<parameter name="a">x\n<parameter name="b">y\n</invoke>', [XY]),
        (hermes.FORMAT, in_hermes('{"a": "x"}'), [X]),
        (hermes.FORMAT, in_hermes('{"a": "x"}}}'), [X]),
        (hermes.FORMAT, in_hermes("{'a': 'x',}}"), [X]),
        (hermes.FORMAT, in_hermes('{"a": "x\n\\ud83d\\ude00"}}'), [Call("f", {"a": "x\n😀"})]),
        (hermes.FORMAT, '<tool_call>{"arguments": {"a": "x"}, "name": "functions.f"}</tool_call>', [X]),
        (hermes.FORMAT, '<tool_call>{"name":"g","arguments":{}}</tool_call>', [Call("g", {})]),
        (hermes.FORMAT, in_hermes('{"a": "x"}, "b": "y"}'), [Half]),
        (hermes.FORMAT, in_hermes('{"a": "x"}}, "b": "y"}'), [Half]),
        (hermes.FORMAT, in_hermes('{"a": "x", "a": "y"}}'), [Half]),
        (hermes.FORMAT, in_hermes('{"a": "say "x""}}'), [Half]),
        (hermes.FORMAT, in_hermes('{"a": "C:\\dir\\new"}}'), [Half]),
        (hermes.FORMAT, in_hermes('{"a": "\\ud83d"}}'), [Half]),
        (mistral.NAMED, '[TOOL_CALLS]f[ARGS]{"a": "x"}\nDone.', [X, Text("Done.")]),
        (llama3.FORMAT, '{"name": "Ann"}', None),
        (llama3.FORMAT, '{"name": "f", "description": "x"}', None),
        (llama3.FORMAT, 'Like {"name": "g", "parameters": {}}', None),
        (gemma.FORMAT, "<|tool_call>call:f{a:'x'}<tool_call|>", [X]),
        (gemma.FORMAT, "<|tool_call>call:f{a:['x']}<tool_call|>", [Call("f", {"a": ["x"]})]),
        (gemma.FORMAT, "<|tool_call>call:f{'a':<|\"|>x<|\"|>}<tool_call|>", [X]),
        (gemma.FORMAT, "<|tool_call>call:f{a:'it's'}<tool_call|>", [Half]),
        (gemma.FORMAT, "<|channel>thought\nHm<channel|>Hi<channel|>", [Reasoning("Hm"), Text("Hi")]),
        (gemma.FORMAT, "<|tool_call>call:f{}<tool_call|><channel|>", [Call("f", {})]),
        (gemma.FORMAT, "Hi<|channel>thought\n<channel|>", [Text("Hi")]),
        (harmony.FORMAT, "<|channel|>commentary to=assistant<|channel|>final<|message|>Hi", [Text("Hi")]),
        (harmony.FORMAT, "<|channel|>commentary to=assistant<|message|>Hi", [Text("Hi")]),
        (harmony.FORMAT, "<|channel|>analysis to=assistant<|channel|>final<|message|>Hi", [Text("Hi")]),
        (
            harmony.FORMAT,
            "<|channel|>commentary to=assistant<|channel|>commentary to=functions.f<|message|>{}",
            [Call("f", {})],
        ),
        (harmony.FORMAT, "<|channel|>analysis to=python code<|message|>print(1)", [Text("python print(1)")]),
    ],
)
def test_other_formats(calls, text, pieces):
    assert read(calls, text) == (pieces or [Text(text)])


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (f"Hm.\n{qwen(A)}\n</think>", [Reasoning("Hm."), X]),
        (f"Hm.\n{qwen(A)}\n</think>\n\n", [Reasoning("Hm."), X]),
        (f"Hm.\n{BARE}\n</tool_call>", [Reasoning("Hm."), X]),
        (f"Hm.\n<tool_call> it is.\n{qwen(A)}", [Reasoning("Hm.\n<tool_call> it is."), X]),
        (f"Hm.\n{qwen(A)}\n</think>\nNo.", [Reasoning(f"Hm.\n{qwen(A)}"), Text("No.")]),
        (f"Hm.\n{qwen(A)}\n</think>\n{qwen(A + B)}", [Reasoning(f"Hm.\n{qwen(A)}"), XY]),
        ("Hm.\n<tool_call>\n<function=f>\n</think>", [Reasoning("Hm.\n<tool_call>\n<function=f>")]),
    ],
)
def test_calls_inside_reasoning_count_if_nothing_follows(text, pieces):
    assert read(qwen_xml.FORMAT, text, start=State.REASONING) == pieces


@pytest.mark.parametrize(("calls", "name"), [(kimi.FORMAT, "kimi"), (deepseek.V3_1, "deepseek-v3.1")])
def test_a_marker_that_no_prose_has_needs_no_line_of_its_own(calls, name):
    assert parse_however_cut(expecting(calls), f"<think>Hm. {SAMPLES[name][1]}") == [Reasoning("Hm."), CALL]
