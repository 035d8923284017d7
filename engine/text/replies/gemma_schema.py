"""A tool's schema as Gemma's templates can show it. They print one `type`, and nothing of a reference or a union."""

import json

from engine.text.replies.format import DISGUISE
from engine.text.replies.pieces import Json
from engine.text.schemas import resolve

_MAX_DEPTH = 16  # references may form a loop
_MAX_GROWTH = 32  # or multiply at each level; what they add is kept to so many times the schema's own length
_NULL = {"type": "null"}
_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def disguised(schema: Json) -> Json:
    """The first templates skip a parameter that is named like one of a schema's keywords."""

    def name(key: object) -> object:
        return f"{key}{DISGUISE}" if key in _KEYWORDS else key

    def inner(part: object) -> object:
        return disguised(part) if isinstance(part, dict) else part

    parts: Json = {"items": inner(schema["items"])} if "items" in schema else {}
    if isinstance(properties := schema.get("properties"), dict):
        parts["properties"] = {name(key): inner(each) for key, each in properties.items()}
    if isinstance(required := schema.get("required"), list):
        parts["required"] = list(map(name, required))
    return schema | parts


def flattened(root: Json) -> Json:
    """References are written out, and a union with null becomes its other part, `nullable`."""
    room = _MAX_GROWTH * len(json.dumps(root))

    def flat(schema: object, inside: tuple[str, ...], depth: int) -> object:
        nonlocal room
        if not isinstance(schema, dict) or not depth:
            return schema
        match schema:
            case {"$ref": str(reference), **rest} if isinstance(target := resolve(reference, root), dict):
                if reference not in inside and room > 0:
                    room -= len(json.dumps(target))
                    return flat(target | rest, (*inside, reference), depth - 1)
            case {"anyOf": [dict(one), dict(other)], **rest} if _NULL in (one, other):
                return flat((other if one == _NULL else one) | rest | {"nullable": True}, inside, depth - 1)
            case {"type": ["null", kind] | [kind, "null"]}:
                schema = schema | {"type": kind, "nullable": True}
        parts = {"items": flat(schema["items"], inside, depth - 1)} if "items" in schema else {}
        if isinstance(properties := schema.get("properties"), dict):
            parts["properties"] = {key: flat(each, inside, depth - 1) for key, each in properties.items()}
        return schema | parts

    shown = flat(root, (), _MAX_DEPTH)
    assert isinstance(shown, dict)
    return shown
