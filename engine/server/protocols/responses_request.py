"""A request for OpenAI's responses. Nothing is stored, so each one holds the whole conversation."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from engine.server.protocols.body import Body
from engine.server.protocols.fields import (
    EFFORTS,
    MAX_ALTERNATIVES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    AskedEffort,
    Content,
    Fields,
    Hosted,
    Schema,
    Turn,
    by_type,
    choose_tools,
    enforced,
    unsupported,
)
from engine.server.protocols.refused import Neutral
from engine.server.protocols.responses_tools import Declared, Offer, flat_name, flatten
from engine.server.protocols.turns import Turns
from engine.server.query import Query
from engine.text.dialect import Chat
from engine.text.replies.pieces import Json


class Recorded(Fields):
    """An item, which may have come from an earlier response."""

    inert = Fields.inert | {"id", "status", "caller"}


class Message(Turn, Recorded):
    inert = Recorded.inert | {"phase"}

    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Thought(Recorded):
    inert = Recorded.inert | {"encrypted_content"}

    content: Content = ""
    summary: Content = ""


class FunctionCall(Recorded):
    inert = Recorded.inert | {"async", "parsed_arguments"}

    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = Field(default={})


class CustomCall(FunctionCall):
    input: str


class Output(Recorded):
    inert = Recorded.inert | {"name", "namespace"}

    call_id: str
    output: Content


class MoreTools(Recorded):
    inert = Recorded.inert | {"role"}

    tools: list[Declared] = Field(max_length=MAX_TOOLS, fail_fast=True)


Item = Annotated[
    Message | Thought | FunctionCall | Output | MoreTools | Hosted,
    by_type(
        "message",
        Hosted,
        message=Message,
        reasoning=Thought,
        function_call=FunctionCall,
        function_call_output=Output,
        custom_tool_call=CustomCall,
        custom_tool_call_output=Output,
        additional_tools=MoreTools,
    ),
]


class Chosen(Fields):
    type: str
    name: str
    namespace: str | None = None


class Format(Fields):
    inert = frozenset({"name", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Schema | None = Field(default=None, alias="schema")


class TextOptions(Fields):
    noted: ClassVar[Neutral] = {"verbosity": ("medium",)}  # Codex sends it unasked

    format: Format = Format()


class ReasoningOptions(Fields):
    refused: ClassVar[Neutral] = {"mode": ("standard",), "max_tokens": (), "enabled": (True,)}
    noted: ClassVar[Neutral] = {"context": ("auto",)}
    inert = frozenset({"summary", "generate_summary"})  # the reasoning comes back whole

    effort: AskedEffort | None = None


class ResponsesBody(Body):
    input: Annotated[
        list[Item],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: str = ""
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[Declared] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: str | Chosen = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], fail_fast=True)
    top_logprobs: int = Field(default=0, ge=0, le=MAX_ALTERNATIVES)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _check_choice(cls, choice: object) -> object:
        match choice:
            case "none" | "auto" | "required":
                return choice
            case {"type": "function" | "custom", "name": str()}:
                return Chosen.model_validate(choice)
        raise ValueError('it should be "none", "auto", "required" or {"type": "function", "name": ...}')

    @cached_property
    def offered(self) -> list[Offer | Hosted]:
        more = [tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools]
        return list(flatten([*self.tools, *more]))

    def query(self) -> Query:
        choice, form, effort = self.tool_choice, self.text.format, self.reasoning.effort
        mode, name = (
            (choice, None) if isinstance(choice, str) else ("required", flat_name(choice.namespace, choice.name))
        )
        chat = Chat(
            self._turns(),
            *choose_tools((each.tool for each in self.offered if isinstance(each, Offer)), mode, name),
            parallel=self.parallel_tool_calls,
            schema=enforced(form.type, form.schema_, "text.format"),
            think=None if effort is None else effort != "none",
            effort=EFFORTS.get(effort),
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Query(
            chat,
            self.max_output_tokens,
            self.sampling(),
            stream=self.stream,
            logprobs=self.top_logprobs if scored else None,
            warnings=self.warnings(each.type for each in (*self.offered, *self.input) if isinstance(each, Hosted)),
            cache_salt=self.cache_salt,
        )

    def _turns(self) -> list[Json]:
        turns = Turns(self.instructions)
        for item in self.input:
            match item:
                case Message():
                    turns.say("system" if item.role == "developer" else item.role, item.content)
                case Thought():
                    turns.think(item.content or item.summary)
                case FunctionCall():
                    arguments = {"input": item.input} if isinstance(item, CustomCall) else item.arguments
                    turns.call(item.call_id, flat_name(item.namespace, item.name), arguments)
                case Output():
                    turns.result(item.call_id, item.output)
                case Hosted() if not item.type.endswith("_call"):  # which is the record of a hosted tool's use
                    raise unsupported(f"input of type {item.type!r:.60}", "send the items themselves", "input")
        return turns.messages("input")
