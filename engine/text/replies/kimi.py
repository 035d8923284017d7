"""Kimi K2: `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>`."""

import re

from engine.text.replies.format import CallFormat, Tool, Tools, json_call, rename_calls
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Call

FIRST, LAST = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
BEGIN, ARGUMENTS, END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


def _read(body: str, _: Tools) -> list[Call]:
    label, _marker, arguments = body.partition(ARGUMENTS)
    return [json_call(re.sub(r"^functions\.|:\d+$", "", label.strip()), arguments)]


def _rule(lark: Lark, tool: Tool) -> str:
    label = lark.literal(f"functions.{tool.name}:")
    return f"{label} /[0-9]{{1,5}}/ {lark.literal(ARGUMENTS)} {lark.json(tool.parameters)}"


FORMAT = CallFormat(
    signs=(FIRST, ARGUMENTS),
    opener=BEGIN,
    closer=END,
    read=_read,
    layout=(FIRST + BEGIN, END + BEGIN, END + LAST),
    rule=_rule,
    section=(FIRST, LAST),
    inner=(ARGUMENTS,),
    # A call's id is the only place for its name, and the model imitates the ids that it sees.
    history=lambda messages: rename_calls(messages, lambda name, count: f"functions.{name}:{count}"),
)
