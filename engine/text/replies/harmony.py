"""gpt-oss. A reply is a run of messages, `<|start|>HEADER<|message|>BODY<|end|>`, whose first start is in the prompt.

The header names a channel (`analysis` is the reasoning) and, for a call, a recipient: `to=functions.f`.
"""

import re
from collections.abc import Callable, Collection

from engine.text.replies.format import CallFormat, Thinking, Tool, Tools, json_call, one_call_a_turn
from engine.text.replies.lark import Lark
from engine.text.replies.parser import Expected, Parser, State
from engine.text.replies.pieces import Call, Json, Piece, Text

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def _read(body: str, _: Tools) -> list[Call]:
    name, _marker, arguments = body.partition(MESSAGE)
    return [json_call(name, arguments)]


def _rule(lark: Lark, tool: Tool) -> str:
    return f"{lark.literal(f'{tool.name} {CONSTRAIN}json{MESSAGE}')} {lark.json(tool.parameters)}"


def _turn(message: Json) -> Json:
    """Its template reads `thinking`, and beside a call takes either that or content."""
    if not (thinking := message.get("reasoning_content")):
        return message
    if "tool_calls" not in message:
        return message | {"thinking": thinking}
    return message | {"thinking": "\n\n".join(filter(None, [thinking, message["content"]])), "content": ""}


ANALYSIS = Thinking(f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant", answer=f"{CHANNEL}final{MESSAGE}")
FORMAT = CallFormat(
    signs=(ANALYSIS.opener, "<|call|>"),
    opener=f"{CHANNEL}commentary to=functions.",
    closer=None,
    read=_read,
    layout=(f"{CHANNEL}commentary to=functions.", "", ""),
    rule=_rule,
    history=lambda messages: list(map(_turn, one_call_a_turn(messages))),
)


class HarmonyParser(Parser):
    """It is in a header while its state is START."""

    def __init__(self, expected: Expected, hidden: Collection[str], emit: Callable[[Piece], None]) -> None:
        super().__init__(expected, hidden, emit)
        self._header: list[str] = []
        self._recipient = ""
        self._answered = False

    @staticmethod
    def markers(expected: Expected) -> tuple[str, ...]:
        return START, CHANNEL, CONSTRAIN, MESSAGE, END

    @property
    def answering(self) -> bool:
        return self.state is State.TEXT

    def finish(self) -> None:
        self._plain(self._held)
        header = "".join(self._header)
        if self.state is State.START and header and "<|" not in header and "to=" not in header:
            self._give(Text(header))  # the model ignored the format
        elif self.state is State.TEXT and self._space:
            self._give(Text("".join(self._space)))
        self._end_message()

    def _plain(self, text: str) -> None:
        if self.state is State.START:
            self._header.append(text)
        else:
            super()._plain(text)

    def _marker(self, marker: str) -> None:
        if self.state is not State.START and marker in (START, CHANNEL, END):
            self._end_message()
        if self.state is not State.START:
            return
        if marker != MESSAGE:
            self._header.append(marker)
            return
        header, self._header = "".join(self._header), []
        if recipient := _RECIPIENT.search(header):
            self.state, self._recipient = State.CALL, recipient[1]
        elif f"{CHANNEL}analysis" in header:
            self._enter(State.REASONING)
        else:
            self._enter(State.TEXT)
            self._space = ["\n\n"] if self._answered else []
            self._answered = True

    def _end_message(self) -> None:
        body, self._body = "".join(self._body), []
        if self.state is State.CALL and not self._give_calls(self._recipient + MESSAGE + body):
            self._give(Text(f"{self._recipient} {body}"))
        self._enter(State.START)
