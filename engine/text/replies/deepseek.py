"""DeepSeek. V3 and R1 write `function SEP f` and the arguments in a fenced block; V3.1 writes `f SEP {"x": 1}`."""

import re
from dataclasses import replace

from engine.text.replies.format import CallFormat, Tools, json_call
from engine.text.replies.pieces import Call

FIRST, BEGIN, SEP, END, LAST = (
    "<\uff5ctool\u2581" + name.replace(" ", "\u2581") + "\uff5c>"
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_FENCED = re.compile(rf"function{SEP}([^\n]*+)\s*+```(?:json)?+(.*)```", re.DOTALL)


def _read_fenced(body: str, _: Tools) -> list[Call]:
    if not (match := _FENCED.fullmatch(body.strip())):
        raise ValueError("it has no fenced block")
    return [json_call(match[1], match[2])]


def _read_bare(body: str, _: Tools) -> list[Call]:
    name, _separator, arguments = body.partition(SEP)
    return [json_call(name, arguments)]


V3 = CallFormat(
    signs=(BEGIN, "```json"),
    opener=BEGIN,
    closer=END,
    read=_read_fenced,
    layout=(FIRST + BEGIN, f"\n```{END}\n{BEGIN}", f"\n```{END}{LAST}"),
    rule=lambda lark, tool: " ".join(
        [lark.literal(f"function{SEP}{tool.name}\n```json\n"), lark.json(tool.parameters)]
    ),
    section=(FIRST, LAST),
    inner=(SEP,),
)
V3_1 = replace(
    V3,
    signs=(BEGIN,),
    read=_read_bare,
    layout=(FIRST + BEGIN, END + BEGIN, END + LAST),
    rule=lambda lark, tool: f"{lark.literal(tool.name + SEP)} {lark.json(tool.parameters)}",
)
