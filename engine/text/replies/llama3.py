"""Llama 3.1 to 3.3: a reply that is `{"name": "f", "parameters": {"x": 1}}`, with no marker and one call at most."""

from engine.text.replies.format import CallFormat
from engine.text.replies.history import one_call_a_turn
from engine.text.replies.json_calls import read_named_object
from engine.text.replies.values import json_call_rule

OPENER = '{"name":'

FORMAT = CallFormat(
    signs=("<|start_header_id|>ipython", '"parameters": '),
    opener=OPENER,
    closer=None,
    reader=read_named_object,
    is_marked=False,
    layout=(OPENER, "", "}"),
    rule=json_call_rule(' "NAME", "parameters": '),
    history=one_call_a_turn,
)
