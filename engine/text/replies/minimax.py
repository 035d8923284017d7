"""MiniMax-M2: `<minimax:tool_call><invoke name="f"><parameter name="x">1</parameter></invoke></minimax:tool_call>`.

One pair of outer tags holds all the calls, and a line break follows each tag but a parameter's first.
"""

from engine.text.replies.tag_rules import tagged_format
from engine.text.replies.tags import Tags

OPENER, CLOSER, INVOKE, NAMED = "<minimax:tool_call>", "</minimax:tool_call>", '<invoke name="', '">'
_TAGS = Tags(('<parameter name="', NAMED), ("", "</parameter>"), "</invoke>", (OPENER, CLOSER), (INVOKE, NAMED))

FORMAT = tagged_format(
    _TAGS,
    signs=(OPENER, "<invoke name=", "<parameter name="),
    layout=(f"{OPENER}\n{INVOKE}", f"\n{INVOKE}", f"\n{CLOSER}"),
    value_tags=("<parameter name=", "</parameter>"),
)
