"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, a tag a line."""

from engine.text.replies.tag_rules import tagged_format
from engine.text.replies.tags import Tags

OPENER, CLOSER, FUNCTION = "<tool_call>", "</tool_call>", "<function="
_TAGS = Tags(("<parameter=", ">"), ("", "</parameter>"), "</function>", (OPENER, CLOSER), (FUNCTION, ">"), gap="\n")

FORMAT = tagged_format(
    _TAGS,
    signs=(OPENER, FUNCTION, "<parameter="),
    layout=(f"{OPENER}\n{FUNCTION}", f"\n{CLOSER}\n{OPENER}\n{FUNCTION}", f"\n{CLOSER}"),
    value_tags=("<parameter=", "</parameter>"),
)
