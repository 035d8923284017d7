"""Gemma 4: `<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,{c:true}]}<tool_call|>`.

Arguments are like JSON, with bare keys in alphabetical order, and strings that have no escapes. JSON is read too, and
a grammar asks for it where a schema says more of a value than its type.
"""

import json
import re

from engine.text.json_text import read_json
from engine.text.replies.format import CallFormat, Thinking, Tool, Tools, exchanges_of, json_call
from engine.text.replies.gemma_schema import disguised, flattened
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Call, Json
from engine.text.schemas import resolve, standalone

OPENER, CLOSER, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL = re.compile(r"\s*+call:([^{]*+)(.*)", re.DOTALL)
_KEY = r'[^\s"{}\[\],:][^"{}\[\],:]*+'
# A string of either kind, a bare key, or null as the template prints it. A string that is never closed takes the rest.
_TOKEN = re.compile(
    rf'<\|"\|>(?P<raw>.*?)(?:<\|"\|>|\Z)|"(?:[^"\\]|\\.)*+"?|(?<=[{{,])\s*+(?P<key>{_KEY})(?=:)|None', re.DOTALL
)
_REMARKS = {"title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"}
_MAX_DEPTH = 8  # a schema's references may form a loop


def _as_json(match: re.Match[str]) -> str:
    if match.lastgroup:
        return json.dumps(match["raw"] if match.lastgroup == "raw" else match["key"].strip(), ensure_ascii=False)
    return "null" if match[0] == "None" else match[0]


def _read(body: str, _: Tools) -> list[Call]:
    if not (match := _CALL.fullmatch(body)):
        raise ValueError("it is not a call")
    return [json_call(match[1], read_json(_TOKEN.sub(_as_json, match[2])))]


class _Values:
    """Grammar expressions for the parts of one tool's schema."""

    def __init__(self, lark: Lark, root: Json) -> None:
        self._lark, self._root = lark, root
        self._known: dict[tuple[int, int], tuple[str, object]] = {}  # each holds its schema, whose id must stay its own

    def of(self, schema: object, depth: int) -> str:
        key = id(schema), depth
        if key not in self._known:
            rules = (
                {name: it for name, it in schema.items() if name not in _REMARKS} if isinstance(schema, dict) else {}
            )
            own = self._own_form(rules, depth - 1) if depth else None
            self._known[key] = own or self._lark.json(standalone(rules, self._root)), schema
        return self._known[key][0]

    def _own_form(self, schema: Json, depth: int) -> str | None:
        lark, quote = self._lark, self._lark.literal(QUOTE)
        match schema:
            case {"$ref": str(reference), **rest} if not rest and (target := resolve(reference, self._root)):
                return self.of(target, depth)
            case {"anyOf": [_, *_] as options, **rest} if not rest:
                return lark.either(self.of(each, depth) for each in options)
            case {"type": [_, *_] as kinds, **rest} if not rest:
                return lark.either(self.of({"type": kind}, depth) for kind in kinds)
            case {"enum": [_, *_] as words, **rest} if rest in ({}, {"type": "string"}) and _are_strings(words):
                return lark.either(lark.literal(QUOTE + word + QUOTE) for word in words)
            case {"type": "string", **rest} if not rest:
                return f"{quote} {lark.until(QUOTE)}"
            case {"type": "array", "items": dict(items), **rest} if not rest:
                item = lark.either([self.of(items, depth)])
                return f'"[" ({item} ("," {item})*)? "]"'
            case {"type": "object", "properties": dict(properties), **rest} if _is_closed(properties, rest):
                return self._object(properties, set(rest.get("required", [])), depth)
        return None

    def _object(self, properties: Json, required: set[str], depth: int) -> str:
        """Built from the last key back: what may come where no key has yet been written, and where one has."""
        lark, first, later = self._lark, '"}"', '"}"'
        for key in sorted(properties, key=str.lower, reverse=True):
            written = key if re.fullmatch(_KEY, key) and key == key.strip() else QUOTE + key + QUOTE
            rest = f"{lark.literal(f'{written}:')} {self.of(properties[key], depth)} {later}"
            first = lark.either([rest] if key in required else [rest, first])
            later = lark.either([f'"," {rest}'] if key in required else [f'"," {rest}', later])
        return f'"{{" {first}'


def _are_strings(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _is_closed(properties: Json, rest: Json) -> bool:
    """Whether an object needs no keys but its listed ones."""
    required = rest.get("required", [])
    plain = rest.keys() <= {"required", "additionalProperties"} and not rest.get("additionalProperties")
    return plain and _are_strings(required) and set(required) <= properties.keys()


def _rule(lark: Lark, tool: Tool) -> str:
    return f"{lark.literal(f'call:{tool.name}')} {_Values(lark, tool.parameters).of(tool.parameters, _MAX_DEPTH)}"


def _history(messages: list[Json]) -> list[Json]:
    """Results go into the turn that made the calls, which is the one form that every version of its template takes.

    The words before a call join the reasoning: they would be written after its result, and end the model's turn.
    """
    turns = []
    for message, results in exchanges_of(messages):
        if not (names := {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}):
            turns += [message, *results]
            continue
        responses = [
            {"name": names.get(each.get("tool_call_id"), "unknown"), "response": each["content"]} for each in results
        ]
        thought = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        turns.append(message | {"content": "", "reasoning_content": thought, "tool_responses": responses})
    return turns


THOUGHT = Thinking("<|channel>thought", "<channel|>", gap="\n")
FORMAT = CallFormat(
    signs=(f"{OPENER}call:", QUOTE),
    opener=OPENER,
    closer=CLOSER,
    read=_read,
    layout=(OPENER, CLOSER + OPENER, CLOSER),
    rule=_rule,
    value_tags=(QUOTE, QUOTE),
    history=_history,
    schema=lambda parameters: disguised(flattened(parameters)),
)
