"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, a tag a line."""

import re
from dataclasses import replace

from engine.text.replies import hermes
from engine.text.replies.format import Tool, Tools
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Call
from engine.text.replies.untyped import pairs_rule, read_pairs

_FUNCTION = re.compile(r"<function=([^>]*+)>\s*+(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]*+)>\n?+(.*?)\n?</parameter>\s*+(?=<parameter=|\Z)", re.DOTALL)


def _read(body: str, tools: Tools) -> list[Call]:
    if not (match := _FUNCTION.fullmatch(body.strip())):
        raise ValueError("it is not a function")
    return [read_pairs(match[1].strip(), match[2], _PARAMETER, tools)]


def _rule(lark: Lark, tool: Tool) -> str:
    pairs = pairs_rule(lark, tool, lambda key: lark.literal(f"<parameter={key}>\n"), "\n</parameter>", r'"\n"')
    return " ".join([lark.literal(f"<function={tool.name}>\n"), pairs, lark.literal("</function>")])


FORMAT = replace(
    hermes.FORMAT,
    signs=("<tool_call>", "<function=", "<parameter="),
    read=_read,
    rule=_rule,
    value_tags=("<parameter=", "</parameter>"),
)
