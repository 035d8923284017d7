"""A tool's schema for the templates that print only one `type`, with its `properties`, `items` or `enum`."""

import json
from collections.abc import Callable

from engine.text.replies.pieces import Json
from engine.text.shapes import Shape, all_of, known_shapes

_MAX_DEPTH = 16
_MAX_GROWTH = 32  # references may multiply at each level; what they add is kept to so many times the schema's length


def flattened(root: Json, adapt: Callable[[Json], Json] = dict) -> Json:
    """References are written out until they loop. A union becomes one schema, or else `oneOf`; null becomes `nullable`.

    `adapt` is applied to each schema in the result.
    """
    room = _MAX_GROWTH * len(json.dumps(root))

    def spend(amount: int) -> None:
        nonlocal room
        room -= amount

    def flat(schema: object, inside: tuple[int, ...]) -> object:
        if not isinstance(schema, dict) or room <= 0:
            return {} if isinstance(schema, dict) else schema
        shapes = known_shapes(schema, root, spend)
        for shape in shapes:
            spend(len(shape.properties) + len(json.dumps(_without_children(shape))))
            if room <= 0 and inside:
                return {}
        solid = [shape for shape in shapes if shape.types != ["null"]] or shapes
        is_nullable = len(solid) < len(shapes) or any(_is_nullable(shape) for shape in solid)
        objects = [shape for shape in solid if shape.properties]
        groups = [solid] if not inside or len(objects) == len(solid) else [[shape] for shape in solid]
        options = [merged(group, inside) for group in groups]
        remarks = {key: schema[key] for key in ("description", "default") if key in schema}
        shown = options[0] if len(options) == 1 else _union(options, adapt)
        return adapt(shown | remarks | ({"nullable": True} if is_nullable else {}))

    def merged(shapes: list[Shape], inside: tuple[int, ...]) -> Json:
        """One shape, or several objects as one that has all their properties."""
        shown = {key: each for shape in shapes[::-1] for part in shape.parts[::-1] for key, each in part.items()}
        types = list(dict.fromkeys(kind for shape in shapes if shape.is_typed for kind in _named_types(shape)))
        if types:
            shown["type"] = types[0] if len(types) == 1 else types
        if len(shapes) == 1 and shapes[0].choices is not None:
            shown["enum"] = [value for value in shapes[0].choices if value is not None]
            shown.pop("const", None)
        children = [id(each) for shape in shapes for each in (*shape.all("properties"), *shape.all("items"))]
        if len(inside) > _MAX_DEPTH or any(child in inside for child in children[-1:]):
            return {key: shown[key] for key in ("type", "description") if key in shown}
        inside = (*inside, children[-1] if children else 0)
        if "items" in shown:
            shown["items"] = flat(all_of([each for shape in shapes for each in shape.all("items")]), inside)
        options: dict[str, list[object]] = {}
        for shape in shapes:
            for key, each in shape.properties.items():
                options.setdefault(key, []).append(each)
        if options:
            unions = {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in options.items()}
            shown["properties"] = {key: flat(each, inside) for key, each in unions.items()}
            shown.setdefault("type", "object")
        if "required" in shown:
            shown["required"] = [key for key in shapes[0].required if all(key in each.required for each in shapes)]
        return shown

    shown = flat(root, ())
    assert isinstance(shown, dict)
    return shown


def _without_children(shape: Shape) -> list[Json]:
    return [{key: each for key, each in part.items() if key not in ("properties", "items")} for part in shape.parts]


def _is_nullable(shape: Shape) -> bool:
    return shape.is_typed and "null" in shape.types and len(shape.types) > 1


def _named_types(shape: Shape) -> list[str]:
    implied = {"null", "integer" if "number" in shape.types else ""}
    return [kind for kind in shape.types if kind not in implied] or shape.types


def _union(options: list[Json], adapt: Callable[[Json], Json]) -> Json:
    """Options of one type that differ only in their listed values are one."""
    if not options or any(each.get("type") != options[0].get("type") for each in options):
        return {"oneOf": list(map(adapt, options))}
    if all("enum" in each for each in options):
        return options[0] | {"enum": [value for each in options for value in each["enum"]]}
    return next(each for each in options if "enum" not in each)
