"""Finds where a later JSON Schema, or a later OpenAPI document, breaks what an earlier one promised.

What is taken in may only widen. What is given out may gain fields and named values, but no other type.
"""

from dataclasses import dataclass

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def input_breaks(old, new):
    return _Comparison(old, new, is_input=True).breaks(old, new, "")


def openapi_breaks(old, new):
    takes, gives = (_Comparison(old, new, is_input) for is_input in (True, False))
    found = []
    for path, operations in old["paths"].items():
        for method, was in operations.items():
            where = f"{method.upper()} {path}"
            if (now := new["paths"].get(path, {}).get(method)) is None:
                found.append(f"{where} is gone")
                continue
            if now.get("operationId") != was.get("operationId"):
                found.append(f"{where} has another operationId")
            found += takes.breaks(_request(was), _request(now), where)
            found += gives.breaks(_responses(was), _responses(now), where)
    schemes = [document["components"].get("securitySchemes", {}) for document in (old, new)]
    return found + [f"the security scheme {name} is gone" for name in schemes[0].keys() - schemes[1].keys()]


def record(properties, required=()):
    return {"type": "object", "properties": properties, "required": list(required)}


def _request(operation):
    parameters = {f"{each['in']}:{each['name']}": each for each in operation.get("parameters") or ()}
    parts = {name: (each["schema"], each.get("required")) for name, each in parameters.items()}
    if body := operation.get("requestBody"):
        parts["body"] = _by_media_type(body), body.get("required")
    return record({name: schema for name, (schema, _) in parts.items()}, [name for name in parts if parts[name][1]])


def _responses(operation):
    return record({status: _by_media_type(each) for status, each in operation.get("responses", {}).items()})


def _by_media_type(message):
    return record({media: each.get("schema", {}) for media, each in message.get("content", {}).items()})


def _given(default):
    """An object's default lists every field, and a new one that is null changes nothing."""
    return {key: value for key, value in default.items() if value is not None} if isinstance(default, dict) else default


def _branches(schema, root):
    """The alternatives of a schema, each with one type or none, and no reference."""
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return _branches(target, root)
    assert len(schema.get("allOf", ())) <= 1, "an intersection of schemas cannot be compared"
    if alternatives := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return [branch for each in alternatives for branch in _branches(each, root)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": each} for each in schema["type"]]
    return [schema | {"enum": [schema["const"]]} if "const" in schema else schema]


def _holds(wide, narrow):
    return wide.get("type") in (None, narrow.get("type")) or (wide["type"], narrow.get("type")) == ("number", "integer")


@dataclass(frozen=True)
class _Comparison:
    old_root: dict
    new_root: dict
    is_input: bool

    def breaks(self, old, new, where, within=()):
        if (pair := (id(old), id(new))) in within:  # a schema that contains itself
            return []
        found = []
        if self.is_input and "default" in old and _given(old["default"]) != _given(new.get("default")):
            found.append(f"{where} has another default")
        olds, news = _branches(old, self.old_root), _branches(new, self.new_root)
        if self.is_input:
            matches = [[(was, now) for now in news if _holds(now, was)] for was in olds]
        else:
            matches = [[(was, now) for was in olds if _holds(was, now)] for now in news]
        for candidates in matches:
            outcomes = [list(self._branch_breaks(*each, where, (*within, pair))) for each in candidates]
            found += min(outcomes, key=len, default=[f"{where} has another type"])
        return found

    def _branch_breaks(self, old, new, where, within):
        if "enum" in old and "enum" in new:
            yield from (f"{where} has lost the value {value!r}" for value in old["enum"] if value not in new["enum"])
        properties = new.get("properties", {})
        for name, was in old.get("properties", {}).items():
            inner = f"{where} {name}".strip()
            yield from self.breaks(was, properties[name], inner, within) if name in properties else [f"{inner} is gone"]
        for key in ("items", "additionalProperties"):
            if isinstance(old.get(key), dict):
                now = new[key] if isinstance(new.get(key), dict) else {}
                yield from self.breaks(old[key], now, f"{where} *", within)
        was, now = (set(each.get("required", ())) for each in (old, new))
        if self.is_input:
            yield from (f"{where} {name} is newly required".strip() for name in sorted(now - was))
            yield from (f"{where} has a narrower {key}" for key in _narrowed(old, new))
        else:
            yield from (f"{where} {name} may now be absent" for name in sorted(was - now) if name in properties)


def _narrowed(old, new):
    for key, value in new.items():
        if (
            (key in LOWER_BOUNDS and (key not in old or value > old[key]))
            or (key in UPPER_BOUNDS and (key not in old or value < old[key]))
            or (key == "enum" and key not in old)
            or (key == "pattern" and value != old.get(key))
            or (key == "additionalProperties" and value is False and old.get(key) is not False)
        ):
            yield key
