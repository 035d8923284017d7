"""Text that is still being written. Its readers are generators, which yield when they must wait for more.

No method decides before the text does, so a reader's result cannot depend on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from engine.text.literals import beginning_pattern, literal_pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:/-]*")


@functools.cache
def _patterns(literals: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return literal_pattern(literals), beginning_pattern(literals)


def discard(_: str) -> None:
    pass


class Source:
    def __init__(self, markers: tuple[str, ...], *, is_exact: bool = False) -> None:
        self.markers = markers  # of the reply's format
        self.is_exact = is_exact  # Python's quotes are not taken for JSON's
        self.ended = self.is_cut = False
        self._text, self._at = "", 0
        self._read: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> int:
        return len(self._read)

    def rewind(self, mark: int) -> None:
        again = "".join(self._read[mark:])
        del self._read[mark:]
        if len(again) <= self._at:
            self._at -= len(again)
        else:
            self._text, self._at = again + self._text[self._at :], 0

    def settle(self) -> None:
        """What has been read is a call, and can no longer be text."""
        self._read.clear()

    def unsettled(self) -> str:
        return "".join(self._read) + self._text[self._at :]

    def skip(self, text: str) -> str:
        """Passes text that is known to come next."""
        self._read.append(text)
        self._at += len(text)
        return text

    def char(self) -> Reading[str]:
        """The next character, which stays unread, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def peek(self, *literals: str) -> Reading[str]:
        """The longest of them that comes next, which stays unread, or nothing."""
        whole, beginning = _patterns(literals)
        yield from self.char()
        while not self.ended and beginning.match(self._text, self._at):
            yield
        return match[0] if (match := whole.match(self._text, self._at)) else ""

    def take(self, *literals: str) -> Reading[str]:
        return self.skip((yield from self.peek(*literals)))

    def expect(self, *literals: str) -> Reading[str]:
        """Space may come first."""
        yield from self.space()
        if not (found := (yield from self.take(*literals))):
            raise ValueError(f"{literals[0]} is missing")
        return found

    def run(self, characters: re.Pattern[str], sink: Sink = discard) -> Reading[str]:
        """All that comes next of a class of characters. `sink` gets them as they come."""
        start = self.mark()
        while True:
            if (match := characters.match(self._text, self._at)) and match[0]:
                sink(self.skip(match[0]))
            if self._at < len(self._text) or self.ended:
                return "".join(self._read[start:])
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def name(self) -> Reading[str]:
        """A tool's."""
        yield from self.space()
        name = yield from self.run(_NAME)
        if not (yield from self.char()):
            raise ValueError("the name is cut off")
        return name

    def until(self, literals: tuple[str, ...], sink: Sink = discard) -> Reading[str]:
        """Gives `sink` the text before the first of them, which is returned and stays unread; or nothing at the end."""
        whole, beginning = _patterns(literals)
        while True:
            found = whole.search(self._text, self._at)
            stop = found or beginning.search(self._text, self._at)
            if text := self._text[self._at : stop.start() if stop else None]:
                sink(self.skip(text))
            if found or self.ended:
                return found[0] if found else ""
            yield
