"""Tools, calls and a template for the tests of reply formats."""

import itertools

from engine.text.replies import parser_for
from engine.text.replies.format import Tool
from engine.text.replies.pieces import Call

TYPES = {"path": "string", "zip": "string", "line": "integer", "force": "boolean", "tags": "array", "env": "object"}
EDIT = Tool(
    "edit",
    "Edits a file.",
    {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}},
)
NOW = Tool("now", "Tells the time.", {"type": "object", "properties": {}})
TOOLS = {tool.name: tool for tool in (EDIT, NOW)}
HARD_CALL = Call(
    "edit",
    {
        "path": '  你好 "a\\b"\n</tool_call> ``` [TOOL_CALLS] {\n',
        "zip": "10001",
        "line": -7,
        "force": True,
        "tags": ["x", 1.5, None],
        "env": {"a": {"b": False}},
    },
)

# Hermes' calls and think tags in ChatML, which both the tiny models and SmolLM2 have the tokens for.
HERMES = """\
{% if tools %}
<|im_start|>system
To use a tool, write <tool_call>{"name": ..., "arguments": ...}</tool_call>. The tools:
{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}"""


def parse(expected, parts, hidden=()):
    """The pieces of a reply, with runs of text or reasoning joined."""
    pieces = []
    parser = parser_for(expected, hidden, pieces.append)
    for part in parts:
        parser.push(part)
    parser.finish()
    runs = [(kind, list(run)) for kind, run in itertools.groupby(pieces, type)]
    return [each for kind, run in runs for each in (run if kind is Call else [kind("".join(p.text for p in run))])]


def parse_however_cut(expected, text, hidden=()):
    whole = parse(expected, [text], hidden)
    for step in (1, 2, 3, 7):
        assert parse(expected, [text[at : at + step] for at in range(0, len(text), step)], hidden) == whole
    for at in range(len(text)):
        assert parse(expected, [text[:at], text[at:]], hidden) == whole
    return whole
