"""A request for OpenAI's chat completions."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from engine.server.protocols.choices import ChoicesBody
from engine.server.protocols.fields import (
    EFFORTS,
    MAX_ALTERNATIVES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    AskedEffort,
    Content,
    Fields,
    Function,
    Hosted,
    NotTextError,
    Schema,
    by_type,
    choose_tools,
    invalid,
    skipped,
    unsupported,
)
from engine.server.query import Query
from engine.text.dialect import Chat, call_turn
from engine.text.replies.pieces import Json

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "self"}


class Called(Fields):
    name: str
    arguments: Arguments = Field(default={})


class ToolCall(Fields):
    id: str = ""
    function: Called


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, message: object) -> object:
        """Ollama's clients put pictures beside the content, and OpenAI's put earlier speech there."""
        for key in ("images", "audio"):
            if isinstance(message, dict) and message.get(key):
                raise NotTextError(key)
        return message

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("it needs content")
        return self

    def turn(self) -> Json:
        turn = self.model_dump(exclude={"tool_calls"}, exclude_none=True)
        turn |= {"role": "system" if self.role == "developer" else self.role, "content": self.content or ""}
        calls = [call_turn(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return turn | {"tool_calls": calls} if calls else turn


class FunctionTool(Fields):
    function: Function


class NamedSchema(Fields):
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def enforced(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise invalid("response_format", "it should have json_schema.schema")
        return self.json_schema.schema_


class ChatBody(ChoicesBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[FunctionTool | Hosted, by_type("function", Hosted, function=FunctionTool)]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: tuple[str, str | None] = ("auto", None)  # the mode, and the name
    parallel_tool_calls: bool = True
    web_search_options: Json | None = None
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: AskedEffort | None = None
    chat_template_kwargs: Json = Field(default={})
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_ALTERNATIVES)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _read_choice(cls, choice: object) -> tuple[str, str | None]:
        match choice:
            case str(mode) if mode in ("none", "auto", "required"):
                return mode, None
            case {"type": "function", "function": {"name": str(name)}}:
                return "required", name
        raise ValueError('it should be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}')

    def query(self) -> Query:
        hosted = [tool.type for tool in self.tools if isinstance(tool, Hosted)]
        if "custom" in hosted:
            raise unsupported("custom tools in a chat", "declare a function, or use /v1/responses", "tools")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        if taken := _OWN_VARIABLES & self.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"it cannot set {min(taken)}")
        offered = (tool.function.tool() for tool in self.tools if isinstance(tool, FunctionTool))
        effort, variables = self.reasoning_effort, self.chat_template_kwargs
        think = variables.get("enable_thinking", variables.get("thinking"))
        if not isinstance(think, bool | None):  # a template would take "false" for true
            raise invalid("chat_template_kwargs", "its switch for thinking should be true or false, without quotes")
        chat = Chat(
            [message.turn() for message in self.messages],
            *choose_tools(offered, *self.tool_choice),
            parallel=self.parallel_tool_calls,
            schema=self.response_format.enforced(),
            think=effort != "none" if think is None and effort else think,
            effort=EFFORTS.get(effort),
            variables=variables,
        )
        hosted += [] if self.web_search_options is None else ["web_search"]
        return self.query_of(chat, self.top_logprobs if self.logprobs else None, skipped(hosted))
