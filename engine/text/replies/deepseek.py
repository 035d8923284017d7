"""DeepSeek. V3 and R1 write `function SEP f` and the arguments in a fenced block; V3.1 writes `f SEP {"x": 1}`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from engine.text.replies.calls import Calls
from engine.text.replies.format import CallFormat, Tool
from engine.text.replies.json_calls import read_last_arguments, read_named
from engine.text.replies.pieces import Json
from engine.text.replies.source import Reading, Source
from engine.text.replies.values import json_call_rule

FIRST, BEGIN, SEP, END, LAST = (
    "<\uff5ctool\u2581" + name.replace(" ", "\u2581") + "\uff5c>"
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def _read_fenced(source: Source, calls: Calls) -> Reading[None]:
    yield from source.expect(f"function{SEP}")
    calls.begin((yield from source.name()))
    yield from source.space()
    yield from source.take("```json", "```")
    yield from read_last_arguments(source, calls, "```")


def _fenced(name: str, arguments: str) -> str:
    return f"{BEGIN}function{SEP}{name}\n```json\n{arguments}\n```{END}"


def _turn(message: Json) -> Json:
    """R1's templates drop a call, or lose its first marker in later turns, so the calls go in the content."""
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    written = "\n".join(_fenced(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls)
    return {"role": "assistant", "content": message["content"] + FIRST + written + LAST}


def _describe(example: str, tools: Sequence[Tool]) -> str:
    """DeepSeek's templates leave this to the caller. The headings are those of V3.1's model card."""
    listed = "".join(
        f"### {tool.name}\nDescription: {tool.description}\n\n"
        f"Parameters: {json.dumps(tool.parameters, ensure_ascii=False)}\n\n"
        for tool in tools
    )
    return (
        f"## Tools\nYou have access to the following tools:\n\n{listed}"
        f"To use a tool, write exactly this, with its name and a JSON object that fits its parameters:\n"
        f"{FIRST}{example}{LAST}\n\nSeveral calls may stand between the first marker and the last."
    )


V3 = CallFormat(
    signs=(BEGIN, "```json"),
    opener=BEGIN,
    closer=END,
    reader=_read_fenced,
    layout=(FIRST + BEGIN, f"\n```{END}\n{BEGIN}", f"\n```{END}{LAST}"),
    rule=json_call_rule(f"function{SEP}NAME\n```json\n"),
    section=(FIRST, LAST),
    inner=(SEP,),
    history=lambda messages: list(map(_turn, messages)),
    describe=partial(_describe, _fenced("tool_call_name", "tool_call_arguments")),
)
V3_1 = replace(
    V3,
    signs=(BEGIN,),
    reader=partial(read_named, after=SEP),
    layout=(FIRST + BEGIN, END + BEGIN, END + LAST),
    rule=json_call_rule(f"NAME{SEP}"),
    history=list,
    describe=partial(_describe, f"{BEGIN}tool_call_name{SEP}tool_call_arguments{END}"),
)
