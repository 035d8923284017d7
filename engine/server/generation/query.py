"""The one request, and the one kind of event, that every protocol is an adapter over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from engine.scheduler.request import Outcome
from engine.text.dialect import Chat
from engine.text.replies.pieces import Piece

Prompt = Chat | str | list[int]


@dataclass(frozen=True)
class Query:
    prompt: Prompt
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of Sampling that the request chose
    stops: Sequence[str] = ()
    stream: bool = False
    choices: int = 1
    logprobs: int | None = None  # how many alternatives to give beside each token
    warnings: Sequence[str] = ()  # what was skipped
    reasoning_budget: int | None = None  # the tokens after which the reasoning is closed
    cache_salt: str = ""  # requests share a prefix only if they agree in this


@dataclass(frozen=True)
class End:
    """The last event of a choice."""

    reason: Literal["stop", "length", "calls"]
    outcome: Outcome
    stop: str  # the stop string that ended it, if one did
    reasoning_tokens: int


class Score(NamedTuple):
    token: bytes
    logprob: float
    alternatives: Sequence["Score"] = ()


class Event(NamedTuple):
    choice: int
    piece: Piece | End
    scores: Sequence[Score] = ()  # of the tokens that a Text is made of, where they were asked for
