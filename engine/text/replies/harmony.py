"""gpt-oss. A reply is a run of messages, `<|start|>HEADER<|message|>BODY<|end|>`, whose first start is in the prompt.

The header names a channel (`analysis` is the reasoning) and, for a call, a recipient: `to=functions.f`.
"""

import json
import re
from collections.abc import Callable, Collection

from engine.text.replies.flatten import flattened
from engine.text.replies.format import CallFormat, Thinking
from engine.text.replies.history import one_call_a_turn
from engine.text.replies.json_calls import read_named
from engine.text.replies.parser import Expected, Parser, State
from engine.text.replies.pieces import Json, Piece, Text
from engine.text.replies.values import json_call_rule

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_FRAMING = START, CHANNEL, CONSTRAIN, MESSAGE, END
_FINAL = f"{CHANNEL}final{MESSAGE}"
_RECIPIENT = re.compile(r"to=(?!(?:assistant|user|all)(?![^\s<]))(?:functions\.)?([^\s<]+)")  # those three are no tools


def _schema(parameters: Json) -> Json:
    """Its template joins some defaults to text as they are, and reads `nullable` only of a string or an array."""

    def adapted(part: Json) -> Json:
        if (part.get("enum") or part.get("oneOf")) and not isinstance(part.get("default", ""), str):
            part = part | {"default": json.dumps(part["default"], ensure_ascii=False)}
        if part.get("nullable") and part.get("type") in ("integer", "number", "boolean"):
            part = part | {"type": [part["type"], "null"]}
        return part

    return flattened(parameters, adapted)


def _turn(message: Json) -> Json:
    """Its template reads `thinking`, and beside a call takes either that or content."""
    if not (thinking := message.get("reasoning_content")):
        return message
    if "tool_calls" not in message:
        return message | {"thinking": thinking}
    return message | {"thinking": "\n\n".join(filter(None, [thinking, message["content"]])), "content": ""}


ANALYSIS = Thinking(f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant", answer=_FINAL, framing=_FRAMING)
FORMAT = CallFormat(
    signs=(ANALYSIS.opener, "<|call|>"),
    opener=f"{CHANNEL}commentary to=functions.",
    closer=None,
    reader=read_named,
    layout=(f"{CHANNEL}commentary to=functions.", "", ""),
    rule=json_call_rule(f"NAME {CONSTRAIN}json{MESSAGE}"),
    schema=_schema,
    history=lambda messages: list(map(_turn, one_call_a_turn(messages))),
)


class HarmonyParser(Parser):
    """It is in a header while its state is START."""

    def __init__(self, expected: Expected, hidden: Collection[str], emit: Callable[[Piece], None]) -> None:
        super().__init__(expected, hidden, emit)
        self._header: list[str] = []
        self._answered = False

    @property
    def answering(self) -> bool:
        return self.state is State.TEXT

    def _end(self, cut: bool) -> None:
        header = "".join(self._header)
        if self.state is State.START and header and "<|" not in header and "to=" not in header:
            self._give(Text(header))  # the model ignored the format
        elif self.state is State.TEXT:
            super()._end(cut)

    def _plain(self, text: str) -> None:
        if self.state is State.START:
            self._header.append(text)
        else:
            super()._plain(text)

    def _marker(self, marker: str) -> None:
        if self.state is not State.START and marker in (START, CHANNEL, END):
            self._enter(State.START)
        if self.state is not State.START:
            return
        if marker != MESSAGE:
            self._header.append(marker)
            return
        header, self._header = "".join(self._header), []
        if recipients := _RECIPIENT.findall(header):
            self._begin_calls("", f"{recipients[-1]} ")
        elif header.rpartition(CHANNEL)[2].startswith("analysis"):
            self._enter(State.REASONING)
        else:
            self._enter(State.TEXT)
            self._space = ["\n\n"] if self._answered else []
            self._answered = True
