"""Splits a reply into reasoning, text and tool calls as it is written, with the same result however it is cut.

A call is given out from its name on. What fails before that is text, and what fails later is Broken and ends the reply.
Qwen3.5 and others often call inside their reasoning. Such calls count if nothing follows them, so they are held back.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from engine.text.literals import beginning_pattern, literal_pattern
from engine.text.replies.calls import Calls
from engine.text.replies.format import CallFormat, Thinking, Tools
from engine.text.replies.pieces import Broken, Call, Piece, Reasoning, Text
from engine.text.replies.source import Reading, Source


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

    @property
    def markers(self) -> tuple[str, ...]:
        tags, calls = self.thinking, self.calls.markers if self.calls else ()
        return (tags.framing or (tags.opener, tags.closer, *tags.reserved, *calls)) if tags else calls

    def in_reasoning(self) -> "Expected":
        """For calls inside the reasoning. No grammar holds there, so a strict tool cannot be called."""
        allowed = self.allowed
        if strict := {name for name, tool in self.tools.items() if tool.strict}:
            allowed = tuple(name for name in (self.tools if allowed is None else allowed) if name not in strict)
        return replace(self, start=State.TEXT, parallel=True, allowed=allowed)


class _HeldCalls:
    """Reasoning from a call's opener on, and the calls that it is if the reply ends with it."""

    def __init__(self, expected: Expected, space: list[str]) -> None:
        self.text = space
        self._pieces: list[Piece] = []
        self._is_prose = False
        self._parser = Parser(expected.in_reasoning(), (), self._take)
        self._parser._enter(State.TEXT)

    def add(self, text: str) -> bool:
        """False once it is known to be more than calls."""
        self.text.append(text)
        self._parser.push(text)
        return not self._is_prose

    def calls(self) -> list[Piece]:
        self._parser.finish()
        return [] if self._is_prose else self._pieces

    def _take(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._is_prose |= isinstance(piece, Text | Broken)


class Parser:
    def __init__(self, expected: Expected, hidden: Collection[str], emit: Callable[[Piece], None]) -> None:
        """`hidden` are the markers that are control tokens. They are never given out."""
        self.state = expected.start
        self.done = False  # it has made the one call that it may, or a broken one
        self._expected = expected
        self._hidden = literal_pattern([*hidden, *(expected.thinking.reserved if expected.thinking else ())])
        self._emit = emit
        self._find = literal_pattern(expected.markers).search
        self._unfinished = beginning_pattern(expected.markers).search
        self._held = ""  # what may become a marker
        self._space: list[str] = []  # is dropped if a marker follows
        self._trimming = expected.start is State.REASONING  # and so is the space after one
        self._opener = ""  # of the calls under way
        self._reading: tuple[Source, Calls, Reading[None]] | None = None
        self._after_call = False  # and no text since
        self._held_calls: _HeldCalls | None = None

    @property
    def answering(self) -> bool:
        return self.state in (State.START, State.TEXT)

    def push(self, text: str) -> None:
        self._consume(text, ended=False, cut=False)

    def finish(self, cut: bool = False) -> None:
        """`cut` says that the model did not end the reply itself."""
        self._consume("", ended=True, cut=cut)
        self._end(cut)

    def _consume(self, text: str, *, ended: bool, cut: bool) -> None:
        text, self._held = self._held + text, ""
        while not self.done:
            if self._reading:
                text = self._read_calls(text, ended=ended, cut=cut)
                if self._reading:
                    return
            unfinished = None if ended else self._unfinished(text)
            safe = unfinished.start() if unfinished else len(text)
            at = 0
            while not self._reading and (match := self._find(text, at)) and match.start() < safe:
                self._plain(text[at : match.start()])
                self._marker(match[0])
                at = match.end()
            if not self._reading:
                self._plain(text[at:safe])
                self._held = text[max(at, safe) :]
                return
            text = text[at:]

    def _end(self, cut: bool) -> None:
        if self._held_calls and not cut and (calls := self._held_calls.calls()):
            self._held_calls = None
            for piece in calls:
                self._give(piece)
        self._release()
        if self.state is not State.REASONING and self._space:
            self._give(Text("".join(self._space)))

    def _marker(self, marker: str) -> None:
        thinking, calls, state = self._expected.thinking, self._expected.calls, self.state
        if thinking and marker == thinking.closer and state in (State.START, State.REASONING):
            self._enter(State.TEXT)
        elif state is State.REASONING and calls and not self._held_calls and self._may_open_call(calls, marker):
            self._held_calls = _HeldCalls(self._expected, self._space)
            self._space, self._trimming = [], False
            self._held_calls.add(marker)
        elif state is State.REASONING and self._held_calls:
            self._plain(marker)
        elif thinking and marker == thinking.opener and self._may_reason(thinking):
            self._release()
            self._enter(State.REASONING)
        elif state is State.REASONING or not calls:
            self._plain(self._hidden.sub("", marker))
        elif marker in (calls.opener, *calls.aliases):
            self._begin_calls(marker, "")
        elif marker == calls.bare and (self._begins_line() or state is State.START):
            self._begin_calls("", marker)
        elif marker in calls.section or (marker == calls.closer and self._after_call):
            self._enter(State.TEXT)
        else:
            self._plain(self._hidden.sub("", marker))

    def _may_reason(self, thinking: Thinking) -> bool:
        """A model may repeat the opener that its prompt ended with."""
        if self.state is State.REASONING:
            return self._trimming
        return self.state is State.START or bool(thinking.reserved)

    def _begins_line(self) -> bool:
        return self._trimming or any("\n" in space for space in self._space)

    def _may_open_call(self, calls: CallFormat, marker: str) -> bool:
        """A marker that is only spoken of stands inside a sentence. One with a bar is a token that no prose has."""
        is_token = "|" in marker or "\uff5c" in marker
        return marker in (*calls.triggers, calls.bare) and (is_token or self._begins_line())

    def _release(self) -> None:
        """What was held back is reasoning after all."""
        if self._held_calls:
            text, self._held_calls = self._hidden.sub("", "".join(self._held_calls.text)), None
            if kept := text.rstrip():
                self._give(Reasoning(kept))
            if self.state is State.REASONING:
                self._space = [text[len(kept) :]]

    def _plain(self, text: str) -> None:
        if self._held_calls and self.state is State.REASONING:
            if not self._held_calls.add(text):
                self._release()
            return
        text = text.lstrip() if self._trimming else text
        if kept := text.rstrip():
            self.state = State.TEXT if self.state is State.START else self.state
            self._give((Reasoning if self.state is State.REASONING else Text)("".join(self._space) + kept))
            self._space, self._trimming, self._after_call = [], False, False
        if len(text) > len(kept):
            self._space.append(text[len(kept) :])

    def _enter(self, state: State) -> None:
        self.state, self._space, self._trimming = state, [], True

    def _begin_calls(self, opener: str, start: str) -> None:
        """`start` is text that the reader reads too."""
        expected, form = self._expected, self._expected.calls
        if not form:
            self._enter(State.TEXT)
            self._plain(start)
            return
        is_sure = form.is_marked and not (start and start == form.bare)
        is_first = not start and (self.state is State.START or self._trimming)
        names = expected.tools if expected.allowed is None else expected.allowed
        schemas = {name: tool.parameters for name, tool in expected.tools.items() if name in names}
        takes_others = bool(schemas) and expected.allowed is None and (is_sure or is_first)
        source, calls = Source(expected.markers), Calls(schemas, self._give, is_sure=is_sure, takes_others=takes_others)
        source.feed(start)
        self.state, self._opener, self._reading = State.CALL, opener, (source, calls, form.reader(source, calls))

    def _read_calls(self, text: str, *, ended: bool, cut: bool) -> str:
        """Gives back the text after the calls, once they are over."""
        assert self._reading
        source, calls, reader = self._reading
        source.feed(text)
        source.ended, source.is_cut = ended, cut
        try:
            next(reader)
            calls.flush()
            return ""
        except (StopIteration, ValueError):
            self._reading = None
        if calls.is_open:
            calls.abort()
        elif calls.made:
            self._enter(State.TEXT)
            self._after_call = True
        else:  # a bare opener's first character goes out too, so that it does not open again
            self.state, rest = State.TEXT, source.unsettled()
            self._plain(self._hidden.sub("", self._opener) if self._opener else rest[:1])
            return rest if self._opener else rest[1:]
        return source.unsettled()

    def _give(self, piece: Piece) -> None:
        self._release()
        if not self.done:
            self._emit(piece)
            self.done = isinstance(piece, Broken) or (isinstance(piece, Call) and not self._expected.parallel)
