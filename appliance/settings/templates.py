"""Finds a chat template's mistakes of syntax before a model is loaded with it."""

import functools
import re

from jinja2 import Environment, TemplateSyntaxError
from jinja2.ext import loopcontrols

from engine.errors import MoeboxError

GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # transformers' tag, which is only a scope


@functools.lru_cache(maxsize=1)  # a preview is asked for at each change of any setting
def check_template(source: str) -> None:
    """Only parses. To compile it would run its constant parts, and the daemon runs nothing of a template's."""
    remedy = "mend the template, or leave it out to use the model's own"
    try:
        Environment(extensions=[loopcontrols]).parse(GENERATION.sub(r"\1with", source))
    except TemplateSyntaxError as error:
        cause = f"the chat template has a mistake on line {error.lineno} ({error.message!s:.300})"
        raise MoeboxError(cause, remedy) from error
    except (RecursionError, ValueError) as error:
        raise MoeboxError(f"the chat template cannot be read ({error!s:.300})", remedy) from error
