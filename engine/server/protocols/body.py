"""The fields that every protocol's request has."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, ValidationError, field_validator

from engine.scheduler.sampler import SAMPLERS
from engine.server.generation.query import Prompt, Query
from engine.server.http.limits import read_mended
from engine.server.protocols.fields import Fields, explain
from engine.server.protocols.refused import INERT, NOTED, REFUSED, Neutral
from engine.server.protocols.unread import ignored

MAX_WARNINGS = 32

# llama.cpp's samplers, by their letters. Those that Moebox lacks do nothing here, since their own fields are refused.
_LETTERS = {"e": "penalties", "s": "top_n_sigma", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}
_LETTERS |= {"d": "dry", "y": "typ_p", "f": "tfs_z", "x": "xtc", "a": "adaptive_p"}
_SYNONYMS = {"temp": "temperature", "typical_p": "typ_p", "typical": "typ_p", "tfs": "tfs_z"}


class SamplingFields(Fields):
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    top_n_sigma: float | None = Field(default=None, le=100)
    samplers: tuple[str, ...] | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    repeat_last_n: int | None = Field(default=None, ge=-1)

    @field_validator("samplers", mode="before")
    @classmethod
    def _read_samplers(cls, given: object) -> tuple[str, ...] | None:
        rule = f"it should list some of {', '.join(_LETTERS.values())}, each once"
        if not isinstance(given, str | list) or len(given) > len(_LETTERS):
            raise ValueError(rule)
        spellings = _LETTERS if isinstance(given, str) else _SYNONYMS
        names = [spellings.get(str(name), str(name)) for name in given]
        if len(set(names) & set(_LETTERS.values())) < len(names):
            raise ValueError(rule)
        order = [name for name in names if name in (*SAMPLERS, "penalties")]
        if "penalties" in order[1:]:
            raise ValueError("it should have penalties first, which is where they are applied")
        return tuple(name for name in order if name in SAMPLERS) if names else None

    def sampling(self) -> dict[str, Any]:
        chosen = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if self.seed == -1:  # by which llama.cpp's and vLLM's clients ask for a random one
            del chosen["seed"]
        return chosen | {"top_k": 0} if self.top_k == -1 else chosen


class OllamaOptions(Fields):
    """What would change the answer belongs in the body itself. The rest, such as `num_ctx`, only gets a warning."""

    refused: ClassVar[Neutral] = {**REFUSED, **dict.fromkeys(SamplingFields.model_fields, ())}


class StreamOptions(Fields):
    inert = frozenset({"include_obfuscation"})

    include_usage: bool = False


class Body(SamplingFields):
    """A whole request."""

    refused, noted, inert = REFUSED, NOTED, INERT

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    options: OllamaOptions | None = None
    cache_salt: str = Field(default="", max_length=1024)
    _ignored: list[str] = PrivateAttr(default_factory=list)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        data, is_mended = read_mended(body)
        try:
            request = cls.model_validate(data)
        except ValidationError as error:
            raise explain(error) from None
        request._ignored = ignored(request, data, request.question())
        if is_mended:
            request._ignored.insert(0, "half of a surrogate pair, which is no character, was read as U+FFFD")
        return request

    def question(self) -> str | None:
        """The place of the user's last message, if it ends a request that has no tools.

        A person can ask that again in other words. An agent, or a later turn, could not go on after a refusal.
        """
        return None

    def query_of(self, prompt: Prompt, warnings: list[str], **fields: Any) -> Query:
        """`fields` are those that the protocol names in its own way."""
        shared: dict[str, Any] = {"sampling": self.sampling(), "stream": self.stream, "cache_salt": self.cache_salt}
        return Query(prompt, warnings=warnings, **shared, **fields)

    def warnings(self, hosted: Iterable[str] = (), items: Iterable[str] = ()) -> list[str]:
        """`hosted` and `items` are the kinds of the tools, and of the input items, that were skipped."""
        skipped = [f"skipped the hosted tool {kind!r:.60}, which Moebox cannot run" for kind in dict.fromkeys(hosted)]
        skipped += [f"left out the item {kind!r:.60}, which the model cannot read" for kind in dict.fromkeys(items)]
        warnings = skipped + self._ignored
        more = len(warnings) - MAX_WARNINGS
        return warnings if more <= 0 else [*warnings[:MAX_WARNINGS], f"ignored {more} more fields or tools"]
