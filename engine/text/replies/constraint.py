"""The grammar of a reply that is bound by a tool choice or a schema. The reasoning before it is left free."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.text.replies.format import CallFormat, Tool
from engine.text.replies.lark import SPACE, Lark
from engine.text.replies.parser import Expected, State
from engine.text.replies.pieces import Json
from engine.text.schemas import check_properties

_ANY: Json = {"type": "object"}


def reply_grammar(
    expected: Expected, controls: Mapping[str, int], required: Sequence[Tool], schema: Json | None
) -> str | None:
    """None where anything goes. The reply calls one of `required`, if there are any; else its text fits `schema`."""
    thinking, calls, tools = expected.thinking, expected.calls, expected.tools.values()
    barred = calls.triggers if calls and not tools else ()
    if not (required or barred or schema is not None or any(tool.strict for tool in tools)):
        return None
    lark = Lark(controls)
    header = lark.literal(thinking.answer) if thinking else ""
    text = lark.text_without(barred)
    options = [] if required else [f"{header} {text if schema is None else lark.json(schema)}"]
    if calls and tools:
        # Where a call is the model's own choice, only a strict tool's schema binds it. JSON values can go unchecked.
        offered = [each if each.strict or calls.value_tags else replace(each, parameters=_ANY) for each in tools]
        after_text = not required and schema is None and not header
        options.append(_calls(lark, calls, required or offered, after_text=after_text, parallel=expected.parallel))
    start, space = lark.either(options), "" if header else SPACE
    if thinking and expected.start is State.REASONING:
        start = f"{lark.until(thinking.closer)} {space} {start}"
    elif thinking and expected.may_think:
        start = f"{space} ({lark.literal(thinking.opener)} {lark.until(thinking.closer)} {space})? {start}"
    return lark.grammar(start)


def _calls(lark: Lark, calls: CallFormat, tools: Sequence[Tool], *, after_text: bool, parallel: bool) -> str:
    check_properties([tool.parameters for tool in tools])  # some formats write an object's rule themselves
    before, between, after = calls.layout
    trigger = lark.either(map(lark.until if after_text else lark.literal, calls.triggers))
    opening = f"{trigger} {lark.literal(before.removeprefix(calls.triggers[0]))}"
    call = lark.either(calls.rule(lark, tool) for tool in tools)
    more = f"({lark.literal(between)} {call})*" if parallel and between else ""
    return f"{opening} {call} {more} {lark.literal(after)}"
