"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, a tag a line."""

from engine.text.replies.format import CallFormat
from engine.text.replies.tag_rules import arguments_rule
from engine.text.replies.tags import Tags

OPENER, CLOSER, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_TAGS = Tags(("<parameter=", ">"), ("", "</parameter>"), "</function>", (OPENER, CLOSER), (FUNCTION, ">"), gap="\n")

FORMAT = CallFormat(
    signs=(OPENER, FUNCTION, "<parameter="),
    opener=OPENER,
    closer=CLOSER,
    reader=_TAGS.read,
    layout=(f"{OPENER}\n{FUNCTION}", f"\n{CLOSER}\n{OPENER}\n{FUNCTION}", f"\n{CLOSER}"),
    rule=lambda lark, tool: f"{lark.literal(f'{tool.name}>')} {arguments_rule(lark, _TAGS, tool.parameters)}",
    bare=FUNCTION,
    value_tags=("<parameter=", "</parameter>"),
)
