"""OpenAI's text completions."""

from collections import Counter
from functools import cached_property
from typing import ClassVar

from pydantic import Field, field_validator

from engine.server.errors import unsupported
from engine.server.generation.query import End, Event, Query
from engine.server.protocols.choices import ChoicesBody, ChoicesWriter
from engine.server.protocols.fields import MAX_ALTERNATIVES
from engine.server.protocols.refused import Neutral
from engine.server.protocols.writer import token_text
from engine.text.replies.pieces import Json, Text


class CompletionBody(ChoicesBody):
    refused: ClassVar[Neutral] = {**ChoicesBody.refused, "add_special_tokens": (True,)}

    prompt: str | list[int]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_ALTERNATIVES)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: object) -> object:
        return None if logprobs is False else logprobs

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        match prompt:
            case [str() | list() as only]:
                prompt = only
            case [str() | list(), _, *_]:
                raise unsupported("several prompts in one request", "send a request for each", "prompt")
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int and t >= 0 for t in prompt)):
            return prompt
        raise ValueError("it should be a string or a list of token numbers")

    def query(self) -> Query:
        return self.query_of(self.prompt, self.warnings(), logprobs=self.logprobs)


class CompletionWriter(ChoicesWriter[CompletionBody]):
    reads = CompletionBody
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole_choice(self, events: list[Event]) -> Json:
        return self._fields(events[0] if events else Event(0, Text("")))

    def opening(self) -> str:
        return ": accepted\n\n"

    def event(self, event: Event) -> str:
        if isinstance(event.piece, End):
            return self.last_chunk(event.choice, {"text": ""}, event.piece)
        return self.chunk(event.choice, self._fields(event))

    def _fields(self, event: Event) -> Json:
        assert isinstance(event.piece, Text)
        if self.body.logprobs is None:
            return {"text": event.piece.text, "logprobs": None}
        tokens, offsets = list(map(token_text, event.scores)), []
        for token in tokens:
            offsets.append(self._written[event.choice])
            self._written[event.choice] += len(token)
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [score.logprob for score in event.scores],
            # Reversed, so that of two tokens with the same text the likelier is kept.
            "top_logprobs": [
                {token_text(each): each.logprob for each in (*reversed(score.alternatives), score)}
                for score in event.scores
            ],
            "text_offset": offsets,
        }
        return {"text": event.piece.text, "logprobs": logprobs}

    @cached_property
    def _written(self) -> Counter[int]:
        """Characters so far, by choice."""
        return Counter()
