"""Mistral. Nemo writes `[TOOL_CALLS]` and a JSON list; later models write `[TOOL_CALLS]f[ARGS]{"x": 1}` for each."""

from dataclasses import replace

from engine.text.replies.calls import Calls
from engine.text.replies.format import CallFormat, Thinking
from engine.text.replies.history import rename_calls
from engine.text.replies.json_calls import read_last_arguments, read_objects
from engine.text.replies.source import Reading, Source
from engine.text.replies.values import OBJECT_RULE, json_call_rule

OPENER, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _read_named(source: Source, calls: Calls) -> Reading[None]:
    name = yield from source.name()
    if (yield from source.take(CALL_ID)):
        yield from source.name()
    yield from source.expect(ARGUMENTS)
    calls.begin(name)
    yield from read_last_arguments(source, calls)


THINK = Thinking("[THINK]", "[/THINK]")
LISTED = CallFormat(
    signs=(OPENER,),
    opener=OPENER,
    closer=None,
    reader=read_objects,
    layout=(f"{OPENER}[", ", ", "]"),
    rule=OBJECT_RULE,
    history=lambda messages: rename_calls(messages, lambda _, count: f"{count:09}"),  # its templates want nine
)
NAMED = replace(
    LISTED,
    signs=(OPENER, ARGUMENTS),
    reader=_read_named,
    layout=(OPENER, OPENER, ""),
    rule=json_call_rule(f"NAME{ARGUMENTS}"),
    inner=(CALL_ID, ARGUMENTS),
)
