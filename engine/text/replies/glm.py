"""GLM-4.5 and later: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`.

Up to 4.6 a line break follows the name and each closing tag.
"""

import re

from engine.text.replies.format import CallFormat, Tool, Tools
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Call
from engine.text.replies.untyped import pairs_rule, read_pairs

_PAIR = re.compile(r"<arg_key>([^<]*+)</arg_key>\s*+<arg_value>(.*?)</arg_value>\s*+(?=<arg_key>|\Z)", re.DOTALL)
_BREAK = r'"\n"?'


def _read(body: str, tools: Tools) -> list[Call]:
    name, tag, pairs = body.partition("<arg_key>")
    return [read_pairs(name.strip(), tag + pairs, _PAIR, tools)]


def _rule(lark: Lark, tool: Tool) -> str:
    def opening(key: str) -> str:
        return f"{lark.literal(f'<arg_key>{key}</arg_key>')} {_BREAK} {lark.literal('<arg_value>')}"

    return f"{lark.literal(tool.name)} {_BREAK} {pairs_rule(lark, tool, opening, '</arg_value>', _BREAK)}"


FORMAT = CallFormat(
    signs=("<tool_call>", "<arg_key>", "<arg_value>"),
    opener="<tool_call>",
    closer="</tool_call>",
    read=_read,
    layout=("<tool_call>", "</tool_call>\n<tool_call>", "</tool_call>"),
    rule=_rule,
    inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    value_tags=("<arg_value>", "</arg_value>"),
)
