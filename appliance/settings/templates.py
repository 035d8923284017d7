"""Finds a chat template's mistakes before a model is loaded with it."""

import functools
import re

from jinja2 import Environment, TemplateSyntaxError
from jinja2.ext import loopcontrols

from engine.errors import MoeboxError

GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # transformers' tag, which is only a scope
JSON_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')


@functools.lru_cache(maxsize=1)  # a preview is asked for at each change of any setting
def check_template(source: str) -> None:
    """Only parses. To compile it would run its constant parts, and the daemon runs nothing of a template's."""
    remedy = "mend the template, or leave it out to use the model's own"
    # Both are valid Jinja, and would stand in for every prompt or garble it.
    if "{{" not in source and "{%" not in source:
        cause = f"the chat template is the plain text {source.strip()!r:.80}, so no message would reach the model"
        raise MoeboxError(cause, "give a Jinja template itself, and not its name or its path, or leave it out")
    if JSON_OBJECT.match(source):
        raise MoeboxError("the chat template is JSON", "give only its chat_template, as plain text, or a .jinja file")
    try:
        Environment(extensions=[loopcontrols]).parse(GENERATION.sub(r"\1with", source))
    except TemplateSyntaxError as error:
        cause = f"the chat template has a mistake on line {error.lineno} ({error.message!s:.300})"
        raise MoeboxError(cause, remedy) from error
    except (RecursionError, ValueError) as error:
        raise MoeboxError(f"the chat template cannot be read ({error!s:.300})", remedy) from error
