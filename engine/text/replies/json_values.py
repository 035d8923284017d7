"""Reads JSON as a model writes it, and passes it on as `json.dumps` would write it.

It takes the slips that have one reading: Python's quotes and words, bare keys, a last comma, a line break in a string.
An escape that JSON lacks is not among them, since in "C:\\dir\\new" the next one would be misread too.
"""

import json
import re

from engine.text.json_text import MAX_NESTING, read_json
from engine.text.replies.source import Reading, Sink, Source

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
BARE_KEY = r"""[^"'{}\[\],:<\n]+"""
_KEY = re.compile(BARE_KEY)
_WORD = re.compile(r"[\w.+-]*")
_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}

encode = json.JSONEncoder(ensure_ascii=False).encode


def escaped(text: str) -> str:
    return encode(text)[1:-1]


class JsonReader:
    def __init__(self, source: Source, quote: str = "") -> None:
        """`quote` is a format's own, which encloses a string that has no escapes."""
        self._source, self._raw = source, quote
        self._quotes = tuple(filter(None, ['"', "" if source.is_exact else "'", quote]))

    def value(self, write: Sink, depth: int = 1) -> Reading[None]:
        source = self._source
        if depth > MAX_NESTING:
            raise ValueError("it nests too deeply")
        yield from source.space()
        first = yield from source.peek("{", "[", *self._quotes)
        if first == "{":
            yield from self.members(write, depth)
            write("}")
        elif first == "[":
            write(source.skip(first))
            count = 0
            while (yield from self.has_more("]", count)):
                write(", " if count else "")
                yield from self.value(write, depth + 1)
                count += 1
            write("]")
        elif first:
            write('"')
            yield from self._string(lambda text: write(escaped(text)))
            write('"')
        else:
            word = yield from source.run(_WORD)
            write(encode(read_json(PYTHON_WORDS.get(word, word))))

    def members(self, write: Sink, depth: int = 1) -> Reading[None]:
        """An object, whose last brace is read and not written."""
        write((yield from self._source.expect("{")))
        keys: set[str] = set()
        while (yield from self.has_more("}", len(keys))):
            if (key := (yield from self.key())) in keys:
                raise ValueError("a key has two values")
            write(f"{', ' if keys else ''}{encode(key)}: ")
            keys.add(key)
            yield from self.value(write, depth + 1)

    def has_more(self, closer: str, count: int) -> Reading[bool]:
        """Reads the closer, or what comes before the next item."""
        source = self._source
        if count and (yield from source.expect(",", closer)) == closer:
            return False
        yield from source.space()
        return not (yield from source.take(closer))

    def key(self) -> Reading[str]:
        """With its colon."""
        source = self._source
        if (yield from source.peek(*self._quotes)):
            key = yield from self.text()
        elif not (key := (yield from source.run(_KEY)).strip()):
            raise ValueError("a key is missing")
        yield from source.expect(":")
        return key

    def text(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._string(parts.append)
        return "".join(parts)

    def _string(self, sink: Sink) -> Reading[None]:
        source = self._source
        quote = yield from source.expect(*self._quotes)
        if quote == self._raw:
            yield from source.until((quote,), sink)
        else:
            yield from source.run(_PLAIN[quote], sink)
            while (yield from source.char()) == "\\":
                sink((yield from self._escape(quote)))
                yield from source.run(_PLAIN[quote], sink)
        if not (yield from source.take(quote)):
            raise ValueError("a string is not closed")

    def _escape(self, quote: str) -> Reading[str]:
        written, length = "", 2
        while len(written) < length:
            if not (char := (yield from self._source.char())):
                raise ValueError("an escape is cut off")
            written += self._source.skip(char)
            if written == "\\u" or re.fullmatch(r"\\u[dD][89abAB]", written):  # the first of a surrogate pair
                length = 6 if written == "\\u" else 12
        return quote if written == f"\\{quote}" else str(read_json(f'"{written}"'))
