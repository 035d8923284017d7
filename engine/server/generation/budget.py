"""Closes a reply's reasoning once it has used its budget of tokens."""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from engine.scheduler.sampler import Constraint
from engine.text.replies.format import Thinking
from engine.text.tokenizer import Tokenizer


class ReasoningBudget:
    """A Constraint that stands before the reply's own. While `is_spent`, it allows only the closing tag."""

    def __init__(
        self, inner: Constraint | None, tags: Thinking, tokenizer: Tokenizer, is_spent: Callable[[], bool]
    ) -> None:
        self._inner, self._is_spent, self._size = inner, is_spent, tokenizer.size
        self._closer = tokenizer.encode(tags.closer, add_special=False)
        self._answer = tokenizer.encode(tags.answer, add_special=False)
        self._forced: deque[int] = deque()
        self._has_closed = False

    def allowed(self) -> NDArray[np.uint8] | None:
        mask = self._inner.allowed() if self._inner else None
        if not self._forced and self._is_spent():
            # gpt-oss may go on with a call. If it reasons again instead, its answer is begun for it.
            self._forced.extend(self._closer + self._answer if self._has_closed else self._closer)
            self._has_closed = True
        if not self._forced:
            return mask
        byte, bit = divmod(self._forced[0], 8)
        if mask is not None and not mask[byte] >> bit & 1:
            self._forced.clear()
            return mask
        only = np.zeros(self._size // 8 + 1, np.uint8)
        only[byte] = 1 << bit
        return only

    def accept(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        if self._inner:
            self._inner.accept(token)
