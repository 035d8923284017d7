"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

from engine.text.replies.format import CallFormat
from engine.text.replies.json_calls import read_objects
from engine.text.replies.values import OBJECT_RULE

FORMAT = CallFormat(
    signs=("<tool_call>", "</tool_call>", "arguments"),
    opener="<tool_call>",
    closer="</tool_call>",
    reader=read_objects,
    layout=("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    rule=OBJECT_RULE,
)
