"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]`."""

import json

from engine.text.replies.format import CallFormat
from engine.text.replies.json_calls import read_objects
from engine.text.replies.pieces import Json
from engine.text.replies.values import OBJECT_RULE

OPENER = "<|tool_call|>"


def _turn(message: Json) -> Json:
    """Its templates print only a role and its content, so the calls must be in the content."""
    if calls := message.get("tool_calls"):
        written = json.dumps([call["function"] for call in calls], ensure_ascii=False)
        return {"role": "assistant", "content": message["content"] + OPENER + written}
    return message | {"role": "tool_response"} if message["role"] == "tool" else message


FORMAT = CallFormat(
    signs=(OPENER, "<|start_of_role|>"),
    opener=OPENER,
    closer=None,
    reader=read_objects,
    layout=(f"{OPENER}[", ", ", "]"),
    rule=OBJECT_RULE,
    aliases=("<tool_call>",),  # what 3.1 writes, whatever its template tells it
    history=lambda messages: list(map(_turn, messages)),
)
