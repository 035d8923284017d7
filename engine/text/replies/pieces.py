"""What a reply is made of."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Arguments follow, and then a Call or Broken."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of their JSON, cut between escapes. The last brace comes only with the Call, so half a call never parses."""

    text: str


@dataclass(frozen=True, slots=True)
class Broken:
    """The call under way was cut off or malformed. Nothing follows."""


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Json


Piece = Text | Reasoning | CallStart | Arguments | Call | Broken
