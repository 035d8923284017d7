"""Readers for the formats whose arguments are JSON."""

import re

from engine.text.replies.calls import Calls
from engine.text.replies.json_values import JsonReader
from engine.text.replies.source import Reading, Sink, Source, discard

_SPARE = re.compile(r"[\s}]*")  # models miscount their last braces


def read_last_arguments(source: Source, calls: Calls, fence: str = "", quote: str = "") -> Reading[None]:
    """The rest of a call whose name has been read. `fence` may follow the arguments."""
    yield from source.space()
    if not (calls.is_open and (yield from source.peek(*source.markers))):  # a call may have none
        yield from _arguments(source, calls.write, quote)
    yield from _end(source, calls, fence)
    yield from source.take(fence)
    source.settle()


def read_named(source: Source, calls: Calls, *, before: str = "", after: str = "", quote: str = "") -> Reading[None]:
    """A name between two markers, and then its arguments."""
    if before:
        yield from source.expect(before)
    name = yield from source.name()
    if after:
        yield from source.expect(after)
    calls.begin(name)
    yield from read_last_arguments(source, calls, quote=quote)


def read_objects(source: Source, calls: Calls) -> Reading[None]:
    """`{"name": "f", "arguments": {}}`, or several, which may be in a list."""
    opener = yield from source.expect("[", "{")
    if opener == "[":
        yield from source.expect("{")
    while True:
        yield from _object(source, calls, "")
        yield from _end(source, calls, "{", *((",", "]") if opener == "[" else ()))
        if opener == "[":
            yield from source.take(",")
            yield from source.space()
        if (yield from source.take("{", "]")) != "{":
            return source.settle()


def read_named_object(source: Source, calls: Calls) -> Reading[None]:
    """One such object, after its `{"name":`."""
    yield from _object(source, calls, "name")
    yield from _end(source, calls, ";")
    yield from source.take(";")
    source.settle()


def _object(source: Source, calls: Calls, key: str) -> Reading[None]:
    """After its first brace, and after `key` if one is given."""
    reader = JsonReader(source)
    seen: set[str] = set()
    early: list[str] = []  # arguments that come before the name
    while key or (yield from reader.has_more("}", len(seen))):
        key = key or (yield from reader.key())
        if (key := "arguments" if key == "parameters" else key) in seen:
            raise ValueError("a key has two values")
        if key == "name":
            calls.begin((yield from reader.text()).strip())
            for part in early:
                calls.write(part)
        elif key == "arguments":
            yield from _arguments(source, calls.write if "name" in seen else early.append)
        elif key in ("id", "type") and (key == "id" or "name" not in seen):
            yield from reader.value(discard)
        else:
            raise ValueError("it may be an argument that lies outside the others")
        seen, key = seen | {key}, ""
        yield from source.space()
        if {"name", "arguments"} <= seen and (yield from source.peek(*source.markers)):
            break  # the last brace is missing
    if "name" not in seen:
        raise ValueError("it has no name")


def _arguments(source: Source, write: Sink, quote: str = "") -> Reading[None]:
    """Some models quote them a second time, as OpenAI's API does, or write null for none."""
    yield from source.space()
    if (yield from source.take("null")):
        write("{")
        return None
    if (yield from source.char()) != '"':
        return (yield from JsonReader(source, quote).members(write))
    inner = Source(())
    inner.feed((yield from JsonReader(source).text()))
    inner.ended = True
    yield from JsonReader(inner).members(write)
    yield from inner.space()
    if (yield from inner.char()):
        raise ValueError("more follows the arguments")


def _end(source: Source, calls: Calls, *followers: str) -> Reading[None]:
    """Anything else that follows may be more of the arguments, whose quotes the model has mixed up."""
    space = yield from source.run(_SPARE)
    char = yield from source.char()
    is_prose = "\n" in space and char not in "\"',"
    if char and not is_prose and not (yield from source.peek(*source.markers, *followers)):
        raise ValueError("more follows the arguments")
    calls.end(source)
