"""A request for OpenAI's chat completions."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self, get_args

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
    Offered,
    Schema,
    Turn,
    by_type,
    choose_tools,
    enforced,
    invalid,
    unsupported,
)
from engine.server.protocols.refused import Neutral
from engine.server.query import Query
from engine.text.dialect import Chat, call_turn
from engine.text.replies.pieces import Json

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "self"}
_BUDGETS = AliasChoices(
    "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
)


class Called(Fields):
    inert = frozenset({"index", "parsed_arguments"})

    name: str
    arguments: Arguments = Field(default={})


class ToolCall(Fields):
    inert = Fields.inert | {"index"}

    id: str = ""
    function: Called


class Message(Turn):
    inert = Fields.inert | {"annotations", "parsed", "audio"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    refusal: str = ""
    name: str | None = Field(default=None, validation_alias=AliasChoices("name", "tool_name"))
    prefix: bool = Field(default=False, validation_alias=AliasChoices("prefix", "partial"))  # the reply continues it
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
        turn = self.model_dump(exclude={"tool_calls", "refusal", "prefix"}, exclude_none=True)
        turn |= {"role": "system" if self.role == "developer" else self.role, "content": self.content or self.refusal}
        calls = [call_turn(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return turn | {"tool_calls": calls} if calls else turn


class FunctionTool(Offered):
    function: Function


class ChosenName(Fields):
    name: str


class Chosen(Fields):
    function: ChosenName


class NamedSchema(Fields):
    inert = frozenset({"name", "strict"})

    schema_: Schema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema")  # llama.cpp's place for it

    def enforced(self) -> Json | None:
        return enforced(self.type, self.json_schema.schema_ if self.json_schema else self.schema_, "response_format")


class ChatBody(ChoicesBody):
    refused: ClassVar[Neutral] = {**ChoicesBody.refused, "add_special_tokens": (False,)}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[FunctionTool | Hosted, by_type("function", Hosted, function=FunctionTool)]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: str | Chosen = "auto"
    parallel_tool_calls: bool = True
    web_search_options: Json | None = None
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: AskedEffort | None = None
    think: bool | AskedEffort | None = None  # Ollama's
    reasoning_budget: int = Field(default=-1, ge=-1, validation_alias=_BUDGETS)
    chat_template_kwargs: Json = Field(default={})
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_ALTERNATIVES)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _read_choice(cls, choice: object) -> str | Chosen:
        match choice:
            case str(mode) if mode in ("none", "auto", "required"):
                return mode
            case {"type": "function", "function": {"name": str()}}:
                return Chosen.model_validate(choice)
        raise ValueError('it should be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}')

    @field_validator("think", mode="plain")
    @classmethod
    def _read_think(cls, think: object) -> object:
        """A union's own error would name a field that does not exist."""
        if not isinstance(think, bool) and think not in get_args(AskedEffort):
            raise ValueError("it should be true, false or an effort")
        return think

    def query(self) -> Query:
        hosted = [tool.type for tool in self.tools if isinstance(tool, Hosted)]
        if "custom" in hosted:
            raise unsupported("custom tools in a chat", "declare a function, or use /v1/responses", "tools")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        if taken := _OWN_VARIABLES & self.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"it cannot set {min(taken)}")
        offered = (tool.function.tool() for tool in self.tools if isinstance(tool, FunctionTool))
        choice, budget = self.tool_choice, self.reasoning_budget
        mode, name = (choice, None) if isinstance(choice, str) else ("required", choice.function.name)
        effort = self.reasoning_effort or (self.think if isinstance(self.think, str) else None)
        chat = Chat(
            [message.turn() for message in self.messages],
            *choose_tools(offered, mode, name),
            parallel=self.parallel_tool_calls,
            schema=self.response_format.enforced(),
            think=self._thinks(effort),
            effort=EFFORTS.get(effort),
            variables=self.chat_template_kwargs,
        )
        hosted += [] if self.web_search_options is None else ["web_search"]
        logprobs = self.top_logprobs if self.logprobs else None
        return self.query_of(self._continued(chat), logprobs, hosted, None if budget < 0 else budget)

    def _thinks(self, effort: AskedEffort | None) -> bool | None:
        variables = self.chat_template_kwargs
        think = variables.get("enable_thinking", variables.get("thinking"))
        if not isinstance(think, bool | None):  # a template would take "false" for true
            raise invalid("chat_template_kwargs", "its switch for thinking should be true or false, without quotes")
        if think is not None:
            return think
        if self.reasoning_budget == 0 or self.think is False:
            return False
        return effort != "none" if effort else self.think is True or None

    def _continued(self, chat: Chat) -> Chat:
        index = next((index for index, message in enumerate(self.messages) if message.prefix), None)
        if index is None:
            return chat
        last, param = self.messages[-1], f"messages[{index}].prefix"
        if not 0 < index == len(self.messages) - 1 or last.role != "assistant":
            raise invalid(param, "only the assistant's message that ends a conversation can be continued")
        if last.tool_calls or last.reasoning_content or chat.required or chat.schema is not None:
            raise invalid(param, "it cannot be used with calls, reasoning, a format or a forced tool")
        return replace(chat, messages=chat.messages[:-1], prefill=last.content or "")
