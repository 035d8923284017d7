"""Finds the fields of a request that nothing reads. Each is refused, named in a warning, or known to change nothing."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from pydantic import AliasChoices

from engine.server.protocols.fields import Fields, Hosted, Part, unsupported

MAX_NAME_CHARS = 48

_INDEX = re.compile(r"\[\d+\]")


def ignored(request: Fields, data: Mapping[str, Any]) -> list[str]:
    """A warning for each field of `data` that `request` lacks. One that many messages have is named in the first."""
    firsts: dict[tuple[str, str], str] = {}
    for place, key in _unread(request, data, ""):
        firsts.setdefault((_INDEX.sub("", place), key), place)
    paths = (f"{place}{key[:MAX_NAME_CHARS]}" for (_, key), place in firsts.items())
    return [f"ignored the field {path!r:.160}, which Moebox does not use" for path in paths]


@cache
def _names(kind: type[Fields]) -> dict[str, tuple[str, bool]]:
    """For each key that is read: its field, and whether that has other keys."""
    names: dict[str, tuple[str, bool]] = {}
    for name, field in kind.model_fields.items():
        if isinstance(alias := field.validation_alias, AliasChoices):
            names |= {str(key): (name, True) for key in alias.choices}
        else:
            names[str(alias or name)] = name, False
    return names


def _unread(read: Fields, data: Mapping[str, Any], place: str) -> Iterator[tuple[str, str]]:
    names = _names(type(read))
    for key, value in data.items():
        if value is None:
            continue
        if key in names:
            name, has_others = names[key]
            if isinstance(value, dict | list):
                yield from _within(getattr(read, name), value, place + key)
            elif has_others and getattr(read, name) != value:
                yield place, key
        elif key in read.refused:
            if value not in read.refused[key]:
                remedy = "leave it out, or use the protocol's own field"
                raise unsupported(f"{place}{key} on this route", remedy, place + key)
        elif key not in read.inert and value not in read.noted.get(key, ()):
            yield place, key


def _within(read: object, given: object, path: str) -> Iterator[tuple[str, str]]:
    """Schemas, arguments and the like are the client's own, and are read whole."""
    if isinstance(read, Fields) and isinstance(given, dict) and not isinstance(read, Hosted):
        yield from _unread(read, given, f"{path}.")
    elif isinstance(given, list) and given and isinstance(given[0], dict):
        parts = read if isinstance(read, list) else [Part()] * len(given)  # which have been joined into one text
        for index, (each, part) in enumerate(zip(parts, given, strict=True)):
            yield from _within(each, part, f"{path}[{index}]")
