"""A value that is written as bare text. Only the tool's schema can tell 7 from "7"."""

import re
from contextlib import suppress

from engine.text.json_text import read_json
from engine.text.replies.json_values import PYTHON_WORDS, encode, escaped
from engine.text.replies.source import Sink
from engine.text.shapes import Shape, type_of

_WORDS = "|".join(word[:end] for word in (*PYTHON_WORDS, *PYTHON_WORDS.values()) for end in range(1, len(word) + 1))
_MAY_BE_JSON = re.compile(rf"\s*+(?:[\[{{]|(?:-?\d[\d.eE+-]*+|-|{_WORDS})?\s*\Z)")
_HEAD_CHARS = 400  # by which a value has shown whether it may be JSON


class BareValue:
    """Writes a value as JSON, from when it is known to be a string."""

    def __init__(self, shapes: list[Shape], types: set[str], gap: str, write: Sink) -> None:
        self._shapes, self._types, self._gap, self._write = shapes, types, gap, write
        self._held: list[str] | None = []
        self._head = ""

    def add(self, text: str) -> None:
        text, self._gap = text.removeprefix(self._gap), ""
        if self._held is None:
            self._write(escaped(text))
            return
        self._held.append(text)
        self._head += text[: _HEAD_CHARS - len(self._head)]
        if "string" in self._types and not self._may_be_other():
            self._write('"' + escaped("".join(self._held)))
            self._held = None

    def end(self) -> None:
        self._write('"' if self._held is None else encode(self._typed("".join(self._held))))

    def _may_be_other(self) -> bool:
        if nested := {"[": "array", "{": "object"}.get(self._head.lstrip()[:1]):
            return nested in self._types
        return len(self._types) > 1 and bool(_MAY_BE_JSON.match(self._head))

    def _typed(self, text: str) -> object:
        """A listed string comes first. A value that does not fit its type stays text, for the tool to refuse."""
        if any(text in (shape.choices or ()) for shape in self._shapes):
            return text
        with suppress(ValueError):
            value = read_json(PYTHON_WORDS.get(text.strip(), text))
            if isinstance(value, float) and value.is_integer() and not self._types & {"string", "number"}:
                value = int(value) if "integer" in self._types else value
            fitting = [shape for shape in self._shapes if type_of(value) in shape.types]
            if "string" in self._types:
                fitting = [shape for shape in fitting if shape.choices is None or value in shape.choices]
            if not isinstance(value, str) and (fitting or not self._types):
                return value
        return text
