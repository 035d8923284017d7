"""Gemma 4: `<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,{c:true}]}<tool_call|>`.

Arguments are like JSON, with bare keys, and strings that have no escapes. JSON is read too, and a grammar asks for it
where a schema says more of a value than its type.
"""

import json
import re
from functools import partial

from engine.text.replies.flatten import flattened
from engine.text.replies.format import NAME_SUFFIX, CallFormat, Thinking, Tool
from engine.text.replies.history import exchanges_of, without_orphans
from engine.text.replies.json_calls import read_named
from engine.text.replies.json_values import BARE_KEY
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Json
from engine.text.replies.values import Values

OPENER, CLOSER, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_PLAIN_KEY = r"/[\w$@.-]+:/"
_KEYWORDS = ("description", "type", "properties", "required", "nullable")


class _Values(Values):
    spacing = ""

    def key(self, key: str) -> str:
        quoted = f'{super().word(key)} ":" " "?'
        if re.fullmatch(BARE_KEY, key) and key == key.strip():
            return self.lark.terminal(f"{self.lark.literal(f'{key}:')} | {quoted}")
        return self.lark.either([f'{self.word(key)} ":"', quoted])

    def other_key(self, keys: list[str]) -> str:
        quoted = super().other_key(keys)
        return self.lark.either([self.unlisted(_PLAIN_KEY, [f"{key}:" for key in keys]), quoted, f'{quoted} " "'])

    def word(self, word: str) -> str:
        return self.lark.literal(json.dumps(word, ensure_ascii=False) if QUOTE in word else QUOTE + word + QUOTE)

    def words(self, words: list[str]) -> str:
        return self.lark.either(map(self.word, words))

    def text(self) -> str:
        return f"{self.lark.literal(QUOTE)} {self.lark.until(QUOTE)}"


def _rule(lark: Lark, tool: Tool) -> str:
    return f"{lark.literal(f'call:{tool.name}')} {_Values(lark, tool.parameters).arguments()}"


def _adapted(part: Json) -> Json:
    """Its templates print one `type`, and the first ones skip a parameter that is named like a schema's keyword."""

    def name(key: object) -> object:
        return f"{key}{NAME_SUFFIX}" if key in _KEYWORDS else key

    changed: Json = {}
    if "oneOf" in part:
        changed["type"] = "|".join(dict.fromkeys(str(each.get("type", "any")) for each in part["oneOf"]))
    if isinstance(properties := part.get("properties"), dict):
        changed["properties"] = {name(key): each for key, each in properties.items()}
    if isinstance(required := part.get("required"), list):
        changed["required"] = list(map(name, required))
    return part | changed


def _history(messages: list[Json]) -> list[Json]:
    """Results go into the turn that made the calls, which is the one form that every version of its template takes.

    The words before a call join the reasoning: they would be written after its result, and end the model's turn.
    """
    turns = []
    for message, results in exchanges_of(messages):
        if not (names := {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}):
            turns += without_orphans([message, *results])
            continue
        responses = [
            {"name": names.get(each.get("tool_call_id"), "unknown"), "response": each["content"]} for each in results
        ]
        thought = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        turns.append(message | {"content": "", "reasoning_content": thought, "tool_responses": responses})
    return turns


THOUGHT = Thinking("<|channel>thought", "<channel|>", gap="\n", reserved=("<|channel>", "<channel|>"))
FORMAT = CallFormat(
    signs=(f"{OPENER}call:", QUOTE),
    opener=OPENER,
    closer=CLOSER,
    reader=partial(read_named, before="call:", quote=QUOTE),
    layout=(OPENER, CLOSER + OPENER, CLOSER),
    rule=_rule,
    value_tags=(QUOTE, QUOTE),
    history=_history,
    schema=lambda parameters: flattened(parameters, _adapted),
)
