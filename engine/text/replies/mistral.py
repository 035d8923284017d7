"""Mistral. Nemo writes `[TOOL_CALLS]` and a JSON list; later models write `[TOOL_CALLS]f[ARGS]{"x": 1}` for each."""

import re
from dataclasses import replace

from engine.text.replies.format import CallFormat, Thinking, Tools, json_call, object_rule, read_list, rename_calls
from engine.text.replies.pieces import Call

OPENER, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_CALL = re.compile(r'([^[]*+)(?:\[CALL_ID\]\w*+)?\[ARGS\]((?:"(?:\\.|[^"\\])*+"|(?!\[TOOL_CALLS\])[^"])*+)', re.DOTALL)


def _read_named(body: str, _: Tools) -> list[Call]:
    calls, at = [], 0
    while at <= len(body):
        if not (match := _CALL.match(body, at)) or body[match.end() : match.end() + len(OPENER)] not in ("", OPENER):
            raise ValueError("it is not a call")
        calls.append(json_call(match[1], match[2]))
        at = match.end() + len(OPENER)
    return calls


THINK = Thinking("[THINK]", "[/THINK]")
LISTED = CallFormat(
    signs=(OPENER,),
    opener=OPENER,
    closer=None,
    read=read_list,
    layout=(f"{OPENER}[", ", ", "]"),
    rule=object_rule,
    history=lambda messages: rename_calls(messages, lambda _, count: f"{count:09}"),  # its templates want nine
)
NAMED = replace(
    LISTED,
    signs=(OPENER, ARGUMENTS),
    read=_read_named,
    layout=(OPENER, OPENER, ""),
    rule=lambda lark, tool: f"{lark.literal(tool.name + ARGUMENTS)} {lark.json(tool.parameters)}",
    inner=(CALL_ID, ARGUMENTS),
)
