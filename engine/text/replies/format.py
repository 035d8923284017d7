"""What describes a format, and the parts that several formats share."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from engine.text.replies.calls import Calls
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Call, Json, Piece
from engine.text.replies.source import Reading, Source

# A format's `schema` may end a name with this, so that the template does not recognise the name. It is taken out of
# the prompt. Its space keeps the name's place in a sorted list.
NAME_SUFFIX = f" {secrets.randbelow(10**16):016}"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # the JSON schema of an object
    strict: bool = False  # its arguments must fit the schema even where the model is free not to call it


Tools = Mapping[str, Tool]


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    gap: str = ""  # what the model writes after the opener
    answer: str = ""  # what must stand before the answer
    pause: str = ""  # what the model writes after the closer
    reserved: tuple[str, ...] = ()  # marks that are never text. Where there are any, reasoning may begin again
    framing: tuple[str, ...] = ()  # where a reply is a run of messages, the only markers that it has


THINK = Thinking("<think>", "</think>", gap="\n", pause="\n\n")


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]  # a template in this format holds them all
    opener: str
    closer: str | None  # None where nothing marks the end of the calls
    # Reads the calls after the opener, up to the closer. Raises ValueError where they are malformed.
    reader: Callable[[Source, Calls], Reading[None]]
    # For a grammar: the text before, between and after calls, and an expression for one call to a tool.
    # Nothing stands between calls in a format that has one at most.
    layout: tuple[str, str, str]
    rule: Callable[[Lark, Tool], str]
    section: tuple[str, ...] = ()  # the markers before and after all the calls
    aliases: tuple[str, ...] = ()  # other spellings of the opener
    bare: str = ""  # opens a call too, for a model that leaves the opener out, at the start of a line
    is_marked: bool = True  # False where the opener is also ordinary text
    inner: tuple[str, ...] = ()  # the markers inside a call, which may be control tokens
    value_tags: tuple[str, str] | None = None  # what encloses a raw value; None where values are JSON
    history: Callable[[list[Json]], list[Json]] = list  # earlier turns, as this format's templates want them
    schema: Callable[[Json], Json] = dict  # a tool's parameters, likewise
    describe: Callable[[Sequence[Tool]], str] | None = None  # for the system prompt, where templates leave tools out

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.section, self.opener, *self.aliases, *filter(None, [self.closer, self.bare]), *self.inner)

    @property
    def triggers(self) -> tuple[str, ...]:
        """Each marker that can begin the first call."""
        return self.markers[0], *self.aliases

    def read(self, body: str, tools: Tools) -> list[Call]:
        """The calls in a whole text between the opener and the closer, which a template wrote."""
        pieces: list[Piece] = []
        source = Source(self.markers, is_exact=True)
        source.feed(body + (self.closer or ""))
        source.ended = True
        schemas = {name: tool.parameters for name, tool in tools.items()}
        with suppress(StopIteration):
            next(self.reader(source, Calls(schemas, pieces.append, takes_others=True)))
        return [piece for piece in pieces if isinstance(piece, Call)]
