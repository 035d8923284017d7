"""Arguments that are written as bare text between tags. Only the tool's schema can tell 7 from "7"."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from engine.text.json_text import read_json
from engine.text.replies.format import Tool, Tools
from engine.text.replies.lark import Lark
from engine.text.replies.pieces import Call, Json
from engine.text.schemas import resolve, standalone

_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates print them
_MAX_ALTERNATIVES = 256  # a schema's references may form a loop


def read_pairs(name: str, text: str, pair: re.Pattern[str], tools: Tools) -> Call:
    """`pair` matches one key and its value, with the space after them."""
    root = tools[name].parameters if name in tools else {}
    properties, arguments, at = _properties(root), {}, 0
    while at < len(text):
        if not (match := pair.match(text, at)):
            raise ValueError("it is not an argument")
        key, at = match[1].strip(), match.end()
        arguments[key] = _typed(match[2], _types(_alternatives(properties.get(key), root)))
    return Call(name, arguments)


def pairs_rule(lark: Lark, tool: Tool, opening: Callable[[str], str], closer: str, after: str) -> str:
    """The arguments in the schema's order. Each is the expression `opening(key)`, a value, `closer`, then `after`."""
    root, expressions = tool.parameters, []
    required = set(map(str, root["required"])) if isinstance(root.get("required"), list) else set()
    for key, schema in _properties(root).items():
        alternatives = list(_alternatives(schema, root))
        lark.count(sum(1 + len(_choices(each)) for each in alternatives))
        types = _types(alternatives)
        if types and "string" not in types:
            value = f"{lark.json(standalone(schema, root))} {lark.literal(closer)}"
        elif words := _words(alternatives):
            value = lark.either(lark.literal(word + closer) for word in words)
        else:
            value = lark.until(closer)
        pair = f"({opening(key)} {value} {after})"
        expressions.append(pair if key in required else f"{pair}?")
    return " ".join(expressions)


def _typed(text: str, types: set[str]) -> object:
    """A value that does not fit its type stays text, for the tool to refuse."""
    with suppress(ValueError):
        value = read_json(_PYTHON_WORDS.get(text.strip(), text))
        if "integer" in types and "string" not in types and isinstance(value, float) and value.is_integer():
            return int(value)
        if not isinstance(value, str) and (not types or types & _TYPES[type(value)]):
            return value
    return text


def _properties(root: Json) -> Json:
    return root["properties"] if isinstance(root.get("properties"), dict) else {}


def _types(alternatives: Iterable[Json]) -> set[str]:
    types: set[str] = set()
    for each in alternatives:
        declared = each.get("type")
        types.update(name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str))
        types.update(*(_TYPES[type(value)] for value in _choices(each)))
    return types


def _words(alternatives: list[Json]) -> list[str]:
    """Every value that is allowed, or nothing where any text is."""
    if any(not _choices(each) and each.get("type") not in (None, "null") for each in alternatives):
        return []
    return [value for each in alternatives for value in _choices(each) if isinstance(value, str)]


def _choices(schema: Json) -> list[object]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _alternatives(schema: object, root: Json) -> Iterator[Json]:
    """The schema, and those that it refers to or is a union of."""
    found = [schema]
    for each in found:
        if isinstance(each, dict):
            yield each
            for union in (each.get(key) for key in ("anyOf", "oneOf", "allOf")):
                found += union[:_MAX_ALTERNATIVES] if isinstance(union, list) else []
            found += [resolve(each["$ref"], root)] if isinstance(each.get("$ref"), str) else []
            del found[_MAX_ALTERNATIVES:]
