"""Kimi K2: `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>`."""

import re

from engine.text.replies.calls import Calls
from engine.text.replies.format import CallFormat, Tool
from engine.text.replies.history import rename_calls
from engine.text.replies.json_calls import read_last_arguments
from engine.text.replies.lark import Lark
from engine.text.replies.source import Reading, Source
from engine.text.replies.values import Values

FIRST, LAST = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
BEGIN, ARGUMENTS, END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


def _read(source: Source, calls: Calls) -> Reading[None]:
    label = yield from source.name()
    yield from source.expect(ARGUMENTS)
    calls.begin(re.sub(r"^functions\.|:\d+$", "", label))
    yield from read_last_arguments(source, calls)


def _rule(lark: Lark, tool: Tool) -> str:
    label = lark.literal(f"functions.{tool.name}:")
    return f"{label} /[0-9]{{1,5}}/ {lark.literal(ARGUMENTS)} {Values(lark, tool.parameters).arguments()}"


FORMAT = CallFormat(
    signs=(FIRST, ARGUMENTS),
    opener=BEGIN,
    closer=END,
    reader=_read,
    layout=(FIRST + BEGIN, END + BEGIN, END + LAST),
    rule=_rule,
    section=(FIRST, LAST),
    inner=(ARGUMENTS,),
    # A call's id is the only place for its name, and the model imitates the ids that it sees.
    history=lambda messages: rename_calls(messages, lambda name, count: f"functions.{name}:{count}"),
)
