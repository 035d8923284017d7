"""Writes a grammar in llguidance's Lark. Each method gives an expression, and adds the rules that it needs."""

import json
from collections.abc import Iterable, Mapping

from engine.text.grammar import check_size, json_rule
from engine.text.literals import literal_pattern
from engine.text.replies.pieces import Json

ANY_TEXT = r"/(?s:.*)/"
SPACE = r"/[ \n]{1,4}/?"


class Lark:
    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls  # the markers that are control tokens, which no text matches
        self._split = literal_pattern(controls).split
        self._rules: dict[str, str] = {}
        self._characters = 0

    def count(self, characters: int) -> None:
        """All that is written counts, though its rule be there already: references can repeat it without end."""
        self._characters += characters
        check_size(self._characters)

    def literal(self, text: str) -> str:
        self.count(len(text))
        parts = filter(None, self._split(text))
        return " ".join(
            f"<[{self._controls[part]}]>" if part in self._controls else json.dumps(part, ensure_ascii=False)
            for part in parts
        )

    def json(self, schema: Json) -> str:
        body = f": {json_rule(schema)}"
        self.count(len(body))
        return self._rule(body)

    def until(self, marker: str) -> str:
        """Any text, and then the marker's first appearance."""
        plain, *rest = self._split(marker)
        head = self._rule(f"[lazy]: {ANY_TEXT} {self.literal(plain)}") if plain else ANY_TEXT
        return f"{head} {self.literal(''.join(rest))}"

    def text_without(self, markers: Iterable[str]) -> str:
        spelled = " | ".join(self.literal(marker) for marker in markers if marker not in self._controls)
        return self._rule(f": {ANY_TEXT} & ~({ANY_TEXT} ({spelled}) {ANY_TEXT})", "TERMINAL") if spelled else ANY_TEXT

    def either(self, expressions: Iterable[str]) -> str:
        return self._rule(f": {' | '.join(expressions)}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + body for body, name in self._rules.items())])

    def _rule(self, body: str, kind: str = "rule") -> str:
        return self._rules.setdefault(body, f"{kind}_{len(self._rules)}")
