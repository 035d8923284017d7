"""Compiles a reply's grammar, so that a tool whose schema cannot be enforced does not spoil it for the others."""

from collections.abc import Callable

from engine.errors import GrammarError
from engine.server.generation.prompts import Prepared
from engine.text.dialect import Chat
from engine.text.grammar import Grammar
from engine.text.replies.constraint import loosened, reply_grammar


def enforced(chat: Chat, prepared: Prepared, compiled: Callable[[str], Grammar]) -> tuple[Grammar, list[str]]:
    """Also gives a warning for each tool whose arguments are left free."""
    try:
        return compiled(prepared.grammar or ""), []
    except GrammarError as error:
        if "limit of" in error.cause:
            raise
        expected, required, warnings = loosened(prepared.expected, chat.required, compiled)
        if not warnings:
            raise
    return compiled(reply_grammar(expected, prepared.controls, required, chat.schema) or ""), warnings
