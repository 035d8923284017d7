"""The shape of a JSON schema: how large it may be, and what its references stand for."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from engine.errors import MoeboxError

MAX_SCHEMA_DEPTH = 100  # levels of JSON, and so 50 objects inside each other; llguidance reads 128
MAX_PROPERTIES = 1000  # of one object that is enforced, whose grammar takes quadratic time to compile
_DEFINITIONS = ("$defs", "definitions")


def check_depth(schema: dict[str, Any]) -> dict[str, Any]:
    if any(depth > MAX_SCHEMA_DEPTH for depth, _ in _parts(schema)):
        raise ValueError(f"it should nest no deeper than the limit of {MAX_SCHEMA_DEPTH} levels")
    return schema


def check_properties(schema: object) -> None:
    for _, part in _parts(schema):
        if isinstance(part, dict):
            required = part["required"] if isinstance(part.get("required"), list) else ()
            if (count := max(len(part), len(required))) > MAX_PROPERTIES:
                cause = f"an object in the schema has {count:,} properties, and the limit is {MAX_PROPERTIES:,}"
                raise MoeboxError(cause, "group them into smaller objects")


def resolve(reference: str, root: object) -> object:
    for step in _steps(reference):
        root = root.get(step) if isinstance(root, dict) else None
    return root


def standalone(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root`, with the definitions that it needs. Giving every part all of them would cost their product."""
    shared = {key: root[key] for key in _DEFINITIONS if isinstance(root.get(key), dict)}
    needed: dict[str, dict[str, Any]] = {}
    found = [schema]
    for each in found:
        for _, part in _parts(each):
            if not (isinstance(part, dict) and isinstance(reference := part.get("$ref"), str)):
                continue
            match _steps(reference):
                case [key, name, *_] if name in shared.get(key, ()):
                    if name not in needed.setdefault(key, {}):
                        needed[key][name] = shared[key][name]
                        found.append(shared[key][name])
                case _:  # by an anchor or an id, which any of them may have
                    return {**schema, **shared}
    return {**schema, **needed}


def _steps(reference: str) -> list[str]:
    return [unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]


def _parts(value: object) -> Iterator[tuple[int, object]]:
    """Each object and list, with its depth."""
    found = [(1, value)]
    for depth, part in found:
        yield depth, part
        children = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        found += [(depth + 1, child) for child in children if isinstance(child, dict | list)]
