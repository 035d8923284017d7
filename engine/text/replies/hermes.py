"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

from engine.text.replies.format import CallFormat, object_rule, read_list

FORMAT = CallFormat(
    signs=("<tool_call>", "</tool_call>", "arguments"),
    opener="<tool_call>",
    closer="</tool_call>",
    read=read_list,
    layout=("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    rule=object_rule,
)
