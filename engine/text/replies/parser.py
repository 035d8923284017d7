"""Splits a reply into reasoning, text and tool calls as it is written, with the same result however it is cut.

A call is given out once it is whole. Until then nobody can know that it is not malformed, and so text.
Qwen3.5 and others often call without closing their reasoning, so calls that end a reply count there too.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from engine.text.literals import literal_pattern
from engine.text.replies.format import CallFormat, Thinking, Tools
from engine.text.replies.pieces import Call, Piece, Reasoning, Text

_ESCAPE = re.compile(r"\\.", re.DOTALL)


class State(Enum):
    START = auto()  # only space so far, so reasoning may yet begin
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(frozen=True)
class Expected:
    """What one reply may hold."""

    thinking: Thinking | None = None
    start: State = State.START  # where the prompt leaves off
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)  # those that it may call
    parallel: bool = True
    may_think: bool = True  # False where the prompt has already closed the reasoning
    allowed: tuple[str, ...] | None = None  # where given, only the tools of these names may be called


class Parser:
    def __init__(self, expected: Expected, hidden: Collection[str], emit: Callable[[Piece], None]) -> None:
        """`hidden` are the markers that are control tokens. They are never given out."""
        self.state = expected.start
        self.done = False  # it has made the one call that it may
        self._expected = expected
        self._hidden = literal_pattern(hidden)
        self._emit = emit
        markers = self.markers(expected)
        self._split = literal_pattern(markers).split
        beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._unfinished = re.compile(rf"{literal_pattern(beginnings).pattern}\Z").search
        self._held = ""  # what may become a marker
        self._space: list[str] = []  # is dropped if a marker follows
        self._trimming = expected.start is State.REASONING  # and so is the space after one
        self._opener = ""  # of the call under way
        self._body: list[str] = []
        self._checked = 0  # how many parts of the body `_in_value` has read
        self._in_value = False
        self._unclosed: list[str] = []  # reasoning from a call's opener on, until it is known whether the reply ends so

    @staticmethod
    def markers(expected: Expected) -> tuple[str, ...]:
        thinking, calls = expected.thinking, expected.calls
        return (*((thinking.opener, thinking.closer) if thinking else ()), *(calls.markers if calls else ()))

    @property
    def answering(self) -> bool:
        return self.state in (State.START, State.TEXT)

    def push(self, text: str) -> None:
        *parts, rest = self._split(self._held + text)  # plain text, a marker, plain text, and so on
        for plain, marker in zip(parts[::2], parts[1::2], strict=True):
            self._plain(plain)
            self._marker(marker)
        cut = match.start() if (match := self._unfinished(rest)) else len(rest)
        self._held = rest[cut:]
        self._plain(rest[:cut])

    def finish(self) -> None:
        self._plain(self._held)
        if self.state is State.CALL:
            self._end_call("")
        if self._unclosed:
            self._end_in_reasoning()
        if self.state is not State.REASONING and self._space:
            self._give(Text("".join(self._space)))

    def _marker(self, marker: str) -> None:
        thinking, calls, state = self._expected.thinking, self._expected.calls, self.state
        if state is State.CALL:
            if calls and marker == calls.closer and not self._quoted(calls):
                self._end_call(marker)
            else:
                self._body.append(marker)
        elif self._unclosed and thinking and marker == thinking.closer:
            self._release()
            self._enter(State.TEXT)
        elif self._unclosed or (calls and marker in calls.triggers and self._starts_line_of_reasoning()):
            self._unclosed.append(marker)
        elif thinking and marker == thinking.opener and (state is State.START or self._starts_reasoning()):
            self._enter(State.REASONING)
        elif thinking and marker == thinking.closer and state in (State.START, State.REASONING):
            self._enter(State.TEXT)
        elif calls and state is not State.REASONING and marker in (calls.opener, *calls.aliases):
            self.state, self._opener, self._checked, self._in_value = State.CALL, marker, 0, False
        elif calls and state is not State.REASONING and marker in calls.section:
            self._enter(State.TEXT)
        else:
            self._plain(self._hidden.sub("", marker))

    def _starts_reasoning(self) -> bool:
        """A model may repeat the opener that its prompt ended with."""
        return self.state is State.REASONING and self._trimming

    def _starts_line_of_reasoning(self) -> bool:
        """A marker that is only spoken of stands inside a sentence."""
        return self.state is State.REASONING and (self._trimming or any("\n" in space for space in self._space))

    def _release(self) -> None:
        text, self._unclosed = "".join(self._unclosed), []
        self._plain(self._hidden.sub("", text))

    def _end_in_reasoning(self) -> None:
        pieces: list[Piece] = []
        answer = Parser(replace(self._expected, start=State.TEXT), (), pieces.append)
        answer.push("".join(self._unclosed))
        answer.finish()
        if pieces and all(isinstance(piece, Call) for piece in pieces):
            for piece in pieces:
                self._give(piece)
        else:
            self._release()

    def _plain(self, text: str) -> None:
        if self.state is State.CALL or self._unclosed:
            (self._unclosed or self._body).append(text)
            return
        text = text.lstrip() if self._trimming else text
        if kept := text.rstrip():
            self.state = State.TEXT if self.state is State.START else self.state
            self._give((Reasoning if self.state is State.REASONING else Text)("".join(self._space) + kept))
            self._space, self._trimming = [], False
        if len(text) > len(kept):
            self._space.append(text[len(kept) :])

    def _enter(self, state: State) -> None:
        self.state, self._space, self._trimming = state, [], True

    def _quoted(self, calls: CallFormat) -> bool:
        """Whether the body so far ends inside a value, where the closer is only text."""
        stretch, self._checked = "".join(self._body[self._checked :]), len(self._body)
        if not calls.value_tags:
            self._in_value ^= _ESCAPE.sub("", stretch).count('"') % 2 == 1
        elif calls.value_tags[0] == calls.value_tags[1]:
            self._in_value ^= stretch.count(calls.value_tags[0]) % 2 == 1
        else:
            opened, closed = map(stretch.rfind, calls.value_tags)
            self._in_value = self._in_value if opened == closed else opened > closed
        return self._in_value

    def _end_call(self, closer: str) -> None:
        calls, body, self._body = self._expected.calls, "".join(self._body), []
        assert calls
        if closer == (calls.closer or "") and self._give_calls(body):
            self._enter(State.TEXT)
        else:
            self.state = State.TEXT
            self._plain(self._hidden.sub("", self._opener + body + closer))

    def _give_calls(self, body: str) -> bool:
        """False where the body is not calls to tools that were offered."""
        calls, tools = self._expected.calls, self._expected.tools
        try:
            found = calls.read(body, tools) if calls else []
        except ValueError:
            return False
        if not found or any(call.name not in tools for call in found):
            return False
        for call in found:
            self._give(call)
        return True

    def _give(self, piece: Piece) -> None:
        if not self.done:
            self._emit(piece)
            self.done = isinstance(piece, Call) and not self._expected.parallel
