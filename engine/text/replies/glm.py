"""GLM-4.5 and later: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`.

Up to 4.6 a line break follows the name and each closing tag.
"""

from engine.text.replies.format import CallFormat
from engine.text.replies.tag_rules import arguments_rule
from engine.text.replies.tags import Tags

OPENER, CLOSER = "<tool_call>", "</tool_call>"
_TAGS = Tags(("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"), CLOSER, (OPENER, CLOSER), line="")

FORMAT = CallFormat(
    signs=(OPENER, "<arg_key>", "<arg_value>"),
    opener=OPENER,
    closer=CLOSER,
    reader=_TAGS.read,
    layout=(OPENER, f"{CLOSER}\n{OPENER}", CLOSER),
    rule=lambda lark, tool: f"{lark.literal(tool.name)} {arguments_rule(lark, _TAGS, tool.parameters)}",
    inner=(*_TAGS.key, *_TAGS.value),
    value_tags=_TAGS.value,
)
