"""GLM-4.5 and later: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`.

Up to 4.6 a line break follows the name and each closing tag.
"""

from engine.text.replies.tag_rules import tagged_format
from engine.text.replies.tags import Tags

OPENER, CLOSER = "<tool_call>", "</tool_call>"
_TAGS = Tags(("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"), CLOSER, (OPENER, CLOSER), line="")

FORMAT = tagged_format(
    _TAGS,
    signs=(OPENER, "<arg_key>", "<arg_value>"),
    layout=(OPENER, f"{CLOSER}\n{OPENER}", CLOSER),
    inner=(*_TAGS.key, *_TAGS.value),
    value_tags=_TAGS.value,
)
