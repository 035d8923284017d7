"""Compiles a reply's grammar, so that a tool whose schema cannot be enforced does not spoil it for the others."""

from collections.abc import Callable
from dataclasses import replace

from engine.errors import GrammarError
from engine.server.generation.prompts import Prepared
from engine.text.dialect import Chat
from engine.text.grammar import Grammar
from engine.text.replies.constraint import ANY, callable_tools, reply_grammar
from engine.text.replies.lark import Lark


def enforced(chat: Chat, prepared: Prepared, compiled: Callable[[str], Grammar]) -> tuple[Grammar, list[str]]:
    """Also gives a warning for each tool whose arguments are left free. Where all would be, the error stands."""
    try:
        return compiled(prepared.grammar or ""), []
    except GrammarError as error:
        if "limit of" in error.cause or not (faults := _faults(chat, prepared, compiled)):
            raise
    tools = {
        name: replace(tool, parameters=ANY) if name in faults else tool
        for name, tool in prepared.expected.tools.items()
    }
    required = [tools[tool.name] for tool in chat.required]
    grammar = reply_grammar(replace(prepared.expected, tools=tools), prepared.controls, required, chat.schema)
    warnings = [f"the arguments of the tool {name!r} are unchecked: {error.cause}" for name, error in faults.items()]
    return compiled(grammar or ""), warnings


def _faults(chat: Chat, prepared: Prepared, compiled: Callable[[str], Grammar]) -> dict[str, GrammarError]:
    faults, calls, tools = {}, prepared.expected.calls, callable_tools(prepared.expected, chat.required)
    for tool in tools:
        if calls and tool.parameters is not ANY:
            try:
                lark = Lark({})
                compiled(lark.grammar(calls.rule(lark, tool)))
            except GrammarError as error:
                if "limit of" in error.cause:  # the request is refused, before every tool has cost as much
                    raise
                faults[tool.name] = error
    if faults and len(faults) == len(tools):
        raise next(iter(faults.values()))
    return faults
