"""How a request's JSON is checked, and the fields that the protocols share."""

from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from engine.server.errors import ApiError
from engine.server.protocols.parts import show
from engine.server.protocols.refused import Neutral
from engine.text.replies.format import Tool, json_call
from engine.text.replies.pieces import Json
from engine.text.schemas import check_depth

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_STOPS = 256
MAX_STOP_CHARS = 256
MAX_ALTERNATIVES = 20
MAX_NAME_CHARS = 256

BUDGETS = AliasChoices("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")


def unsupported(what: str, remedy: str, param: str | None) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"Moebox does not support {what}", remedy, param)


def invalid(param: str, rule: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} is not valid", rule, param)


def _join_parts(content: object) -> object:
    return show(content).text if isinstance(content, list) else content


def read_arguments(arguments: object) -> Json | None:
    """None for those of a call that broke off, which its client still sends back."""
    with suppress(ValueError):
        return json_call("", arguments or {}).arguments
    return None


Content = Annotated[str, BeforeValidator(_join_parts)]
Arguments = Annotated[Json | None, BeforeValidator(read_arguments)]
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

    # What becomes of a key that is no field. Any that is in none of these gets a warning.
    refused: ClassVar[Neutral] = {}
    noted: ClassVar[Neutral] = {}  # a warning, unless it asks for nothing
    inert: ClassVar[Set[str]] = {"type", "cache_control"}  # it cannot change the answer
    media: ClassVar[tuple[str, ...]] = ()  # a placeholder stands for it

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Part(Fields):
    """The keys of a part of `Content`."""

    inert = Fields.inert | {
        *("text", "refusal", "prompt_cache_breakpoint"),
        *("annotations", "citations", "logprobs", "parsed", "parsed_output"),  # which came back with an earlier reply
    }


class Turn(Fields):
    """A message. It refuses what only another protocol's messages can hold."""

    refused: ClassVar[Neutral] = {
        **dict.fromkeys(("prefix", "partial"), (False,)),
        **dict.fromkeys(("tools", "tool_calls", "images"), ([],)),
        "function_call": ({},),
    }


class EarlierCall(Fields):
    name: str
    arguments: Arguments = Field(default={})


class Offered(Fields):
    """A tool that the client runs."""

    noted: ClassVar[Neutral] = {"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],)}
    inert = Fields.inert | {"eager_input_streaming"}


class Function(Offered):
    name: Name
    description: str = ""
    parameters: Schema = Field(default={})
    strict: bool = False

    def tool(self) -> Tool:
        if self.parameters.get("type", "object") != "object":
            raise invalid("tools", f"the parameters of {self.name} should be the schema of an object")
        parameters = {"type": "object", "properties": {}} if not self.parameters else self.parameters
        return Tool(self.name, self.description, parameters | {"type": "object"}, self.strict)


class Allowed(Fields):
    """A `tool_choice` of OpenAI's that limits the calls to some of the tools."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = Field(max_length=MAX_TOOLS, fail_fast=True)


def choose_tools(
    offered: Iterable[Tool], mode: str, names: Iterable[object] | None = None, hosted: Sequence[str] = ()
) -> tuple[tuple[Tool, ...], bool, tuple[Tool, ...], tuple[str, ...] | None]:
    """A Chat's `tools`, `may_call`, `required` and `allowed`.

    `mode` is none, auto or required, among the tools of these `names`. `hosted` are the kinds of the other tools.
    """
    listed = tuple(offered)
    if len(listed) > MAX_TOOLS:  # with those of every namespace and item
        raise _too_many("tools", len(listed), MAX_TOOLS)
    tools = {tool.name: tool for tool in listed}
    if len(tools) < len(listed):
        raise invalid("tools", "each tool should have a name of its own")
    if hosted and not tools and mode != "none":  # the model would make its results up
        what = f"the hosted tool {hosted[0]!r:.60}, and the request has no other"
        raise unsupported(what, "offer a tool that the client runs itself, or none", "tools")
    chosen = tuple(tools if names is None else dict.fromkeys(map(str, names)))
    if unknown := [name for name in chosen if name not in tools]:
        raise invalid("tool_choice", f"it needs a function named {unknown[0]!r:.80} in tools")
    if mode == "required" and not chosen:
        raise invalid("tool_choice", "it needs a function in tools")
    required = tuple(tools[name] for name in chosen) if mode == "required" else ()
    return listed, mode != "none" and (names is None or bool(chosen)), required, None if names is None else chosen


def enforced(kind: str, schema: Json | None, param: str) -> Json | None:
    """What the reply must fit, for one of OpenAI's formats."""
    if kind == "json_schema" and schema is None:
        raise invalid(param, "it should have a schema")
    if kind == "text" and schema is not None:
        raise invalid(param, 'with a schema, its type should be "json_schema"')
    return {"type": "object"} if kind == "json_object" and schema is None else schema


def _too_many(param: str, count: int, limit: int) -> ApiError:
    cause = f"{param} has {count:,} entries, and the limit is {limit:,}"
    return ApiError(400, "invalid_value", cause, "send fewer", param)


def explain(error: ValidationError) -> ApiError:
    mistake = error.errors()[0]
    steps = (step for step in mistake["loc"] if step != "[key]")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in steps).lstrip(".")
    if mistake["type"] == "too_long":
        return _too_many(param, len(mistake["input"]), mistake["ctx"]["max_length"])
    if mistake["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"{param} is missing", "add it to the request", param)
    rule = "it should be an object" if mistake["type"] == "model_type" else mistake["msg"].removeprefix("Value error, ")
    for subject in ("Input", "String", "List", "Dictionary"):
        rule = rule.replace(subject, "it", 1)
    return invalid(param, rule)


class Hosted(Fields):
    """A tool that the provider would run."""

    type: str


class Whole(Fields):
    """What is read as a whole, so that none of its keys is named in a warning."""

    model_config = ConfigDict(extra="allow")

    type: str


def by_type(default: str, other: type[Fields], **members: type[Fields]) -> Any:
    """Validates an object as the member that its `type` names. Unlike a union's, its errors name only real fields."""

    def validate(value: object) -> Fields:
        kind = value.get("type") or default if isinstance(value, dict) else default
        return (members.get(kind, other) if isinstance(kind, str) else other).model_validate(value)

    return PlainValidator(validate)
