"""How a request's JSON is checked, and the fields that the protocols share."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from engine.server.errors import ApiError
from engine.server.limits import read_object
from engine.server.protocols.refused import REFUSED
from engine.text.dialect import Effort
from engine.text.replies.format import Tool, json_call
from engine.text.replies.pieces import Json
from engine.text.schemas import check_depth

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_STOPS = 256
MAX_STOP_CHARS = 256
MAX_ALTERNATIVES = 20
MAX_NAME_CHARS = 256

AskedEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: dict[AskedEffort | None, Effort] = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def unsupported(what: str, remedy: str, param: str | None) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"Moebox does not support {what}", remedy, param)


def invalid(param: str, rule: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} is not valid", rule, param)


class NotTextError(ValueError):
    """Content that is well formed, and that no model here can read."""


def part_text(part: object) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise NotTextError(f"content of type {kind!r:.40}")
    raise ValueError('each part should be {"type": "text", "text": "..."}')


def _join_parts(content: object) -> object:
    return "\n".join(map(part_text, content)) if isinstance(content, list) else content


def _read_arguments(arguments: object) -> Json:
    try:
        return json_call("", arguments or {}).arguments
    except ValueError as error:
        raise ValueError(f"it should be the JSON of an object ({error})") from None


Content = Annotated[str, BeforeValidator(_join_parts)]
Arguments = Annotated[Json, BeforeValidator(_read_arguments)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
# It must not break out of any format's markup.
Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=MAX_NAME_CHARS)]
Schema = Annotated[Json, AfterValidator(check_depth)]


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Function(Fields):
    name: Name
    description: str = ""
    parameters: Schema = Field(default={})
    strict: bool = False

    def tool(self) -> Tool:
        if self.parameters.get("type", "object") != "object":
            raise invalid("tools", f"the parameters of {self.name} should be the schema of an object")
        parameters = {"type": "object", "properties": {}} if not self.parameters else self.parameters
        return Tool(self.name, self.description, parameters | {"type": "object"}, self.strict)


class Body(Fields):
    """A whole request."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        data = read_object(body)
        for name, harmless in REFUSED.items():
            if name not in cls.model_fields and data.get(name) not in (None, *harmless):
                raise unsupported(f"{name} on this route", "leave it out, or use the protocol's own field", name)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error) from None

    def sampling(self) -> dict[str, Any]:
        chosen = self.model_dump(include=Body.model_fields.keys() - {"model", "stream"}, exclude_none=True)
        return chosen | {"top_k": 0} if self.top_k == -1 else chosen


def choose_tools(
    offered: Iterable[Tool], mode: str, name: str | None = None
) -> tuple[tuple[Tool, ...], bool, tuple[Tool, ...]]:
    """A Chat's `tools`, `may_call` and `required`. `mode` is none, auto or required."""
    tools = tuple(offered)
    if len(tools) > MAX_TOOLS:  # with those of every namespace and item
        raise _too_many("tools", len(tools), MAX_TOOLS)
    if len({tool.name for tool in tools}) < len(tools):
        raise invalid("tools", "each tool should have a name of its own")
    if mode != "required":
        return tools, mode == "auto", ()
    if not (required := tuple(tool for tool in tools if name in (None, tool.name))):
        raise invalid("tool_choice", f"it needs a function{f' named {name!r:.80}' if name else ''} in tools")
    return tools, True, required


def skipped(kinds: Iterable[str]) -> list[str]:
    return [f"skipped the hosted tool {kind!r:.60}, which Moebox cannot run" for kind in dict.fromkeys(kinds)]


def _too_many(param: str, count: int, limit: int) -> ApiError:
    cause = f"{param} has {count:,} entries, and the limit is {limit:,}"
    return ApiError(400, "invalid_value", cause, "send fewer", param)


def _explain(error: ValidationError) -> ApiError:
    mistake = error.errors()[0]
    steps = (step for step in mistake["loc"] if step != "[key]")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in steps).lstrip(".")
    if isinstance(cause := mistake.get("ctx", {}).get("error"), NotTextError):
        return unsupported(f"{cause}, in {param}", "send text only", str(mistake["loc"][0]))
    if mistake["type"] == "too_long":
        return _too_many(param, len(mistake["input"]), mistake["ctx"]["max_length"])
    if mistake["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"{param} is missing", "add it to the request", param)
    rule = "it should be an object" if mistake["type"] == "model_type" else mistake["msg"].removeprefix("Value error, ")
    for subject in ("Input", "String", "List", "Dictionary"):
        rule = rule.replace(subject, "it", 1)
    return invalid(param, rule)


class Hosted(Fields):
    """A tool that the provider would run, or a record of its use."""

    type: str


def by_type(default: str, other: type[Fields], **members: type[Fields]) -> Any:
    """Validates an object as the member that its `type` names. Unlike a union's, its errors name only real fields."""

    def validate(value: object) -> Fields:
        kind = value.get("type") or default if isinstance(value, dict) else default
        return (members.get(kind, other) if isinstance(kind, str) else other).model_validate(value)

    return PlainValidator(validate)
