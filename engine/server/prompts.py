"""From a prompt in any form to tokens."""

from engine.errors import MoeboxError
from engine.scheduler.request import ContextError
from engine.server.reply import Chat, Prompt
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer

SLICE_CHARS = 1 << 18
MAX_CHARS_A_TOKEN = 32  # prose has about 4; a run of spaces can have hundreds


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, template: ChatTemplate, context: int) -> list[int]:
    if isinstance(prompt, list):
        tokens = prompt
        if tokens and max(tokens) >= tokenizer.size:
            raise MoeboxError(f"the prompt holds token {max(tokens)}", f"use tokens below {tokenizer.size}")
    else:
        text = template.render(prompt.messages) if isinstance(prompt, Chat) else prompt
        _refuse_huge(text, tokenizer, context)
        tokens = tokenizer.encode(text, add_special=not isinstance(prompt, Chat))
    if not tokens:
        raise MoeboxError("the prompt is empty", "send some text to continue")
    return tokens


def _refuse_huge(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Encoding megabytes takes seconds and gigabytes, so a text far past the context is judged by its start.

    Cutting it into slices adds a few tokens to the count, which the margin covers many times over.
    """
    count = 0
    for end in range(SLICE_CHARS, len(text), SLICE_CHARS):
        count += len(tokenizer.encode(text[end - SLICE_CHARS : end], add_special=False))
        if count > 2 * context:
            raise ContextError(count * len(text) // end, context, exact=False)
        if end >= MAX_CHARS_A_TOKEN * context:
            cause = f"the prompt has {len(text)} characters, and the limit at this context is {end}"
            raise MoeboxError(cause, "shorten the prompt, or start the model with a larger --context")
