"""OpenAI's requests, checked and turned into a Query."""

import codecs
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from engine.scheduler.sampler import Sampling
from engine.server.errors import ApiError
from engine.server.reply import Chat, Prompt, Query

MAX_MESSAGES = 16384
MAX_STOPS = 16
MAX_STOP_CHARS = 256

# Fields of OpenAI's and of other servers' that would change the answer, each with its values that do not.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "mirostat": (0,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "response_format": ({"type": "text"},),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": (),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


def _unsupported(what: str, remedy: str, param: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"Moebox does not support {what}", remedy, param)


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Fields):
    """What chats and completions share."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=Sampling.temperature, ge=0, le=2)
    top_k: int = Field(default=Sampling.top_k, ge=-1)
    top_p: float = Field(default=Sampling.top_p, ge=0, le=1)
    min_p: float = Field(default=Sampling.min_p, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]] = Field(default=[], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            # Unlike `json`, this parser refuses lone surrogates and bounds the depth.
            data = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"the body is not valid JSON ({error})", "send UTF-8 JSON") from error
        if not isinstance(data, dict):
            raise ApiError(400, "invalid_json", "the body is not a JSON object", "put the request's fields in {}")
        for name, harmless in UNSUPPORTED.items():
            # In a completion, `logprobs: 0` asks for them, though Python takes 0 for False.
            value = data.get(name)
            if value is not None and (value not in harmless or (name == "logprobs" and value is not False)):
                raise _unsupported(f"{name} with this value", "leave it out", name)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error) from None

    def query(self) -> Query:
        sampling = Sampling(self.temperature, max(self.top_k, 0), self.top_p, self.min_p, self.seed)
        stops = [stop for stop in self.stop if stop]
        return Query(self._prompt(), self.max_completion_tokens or self.max_tokens, sampling, stops, self.stream)

    @abstractmethod
    def _prompt(self) -> Prompt: ...


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = Field(default=None, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_part_text, content)) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("it needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


def _part_text(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise _unsupported(f"content of type {kind!r:.40}", "send text only", "messages")
    raise ValueError('each part should be {"type": "text", "text": "..."}')


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)

    def _prompt(self) -> Prompt:
        return Chat([message.for_template() for message in self.messages])


class CompletionBody(Body):
    prompt: str | list[int]

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        match prompt:
            case [str() | list() as only]:
                prompt = only
            case [str() | list(), _, *_]:
                raise _unsupported("several prompts in one request", "send a request for each", "prompt")
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int and t >= 0 for t in prompt)):
            return prompt
        raise ValueError("it should be a string or a list of token numbers")

    def _prompt(self) -> Prompt:
        return self.prompt


def _explain(error: ValidationError) -> ApiError:
    mistake = error.errors(include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in mistake["loc"]).lstrip(".")
    if mistake["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"{param} is missing", "add it to the request", param)
    rule = "it should be an object" if mistake["type"] == "model_type" else mistake["msg"].removeprefix("Value error, ")
    for subject in ("Input", "String", "List"):
        rule = rule.replace(subject, "it", 1)
    return ApiError(400, "invalid_value", f"{param} is not valid", rule, param)
