"""Llama 3.1 to 3.3: a reply that is `{"name": "f", "parameters": {"x": 1}}`, with no marker and one call at most."""

import json

from engine.text.replies.format import CallFormat, Tool
from engine.text.replies.history import one_call_a_turn
from engine.text.replies.json_calls import read_named_object
from engine.text.replies.lark import Lark
from engine.text.replies.values import json_arguments

OPENER = '{"name":'


def _rule(lark: Lark, tool: Tool) -> str:
    head = lark.literal(f' {json.dumps(tool.name, ensure_ascii=False)}, "parameters": ')
    return f"{head} {json_arguments(lark, tool.parameters)}"


FORMAT = CallFormat(
    signs=("<|start_header_id|>ipython", '"parameters": '),
    opener=OPENER,
    closer=None,
    reader=read_named_object,
    is_marked=False,
    layout=(OPENER, "", "}"),
    rule=_rule,
    history=one_call_a_turn,
)
