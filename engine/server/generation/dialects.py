"""A sandbox for each chat that is being rendered, so that a slow one holds up no other tenant's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from engine.settings import Reasoning
from engine.text.dialect import Dialect
from engine.text.template import ChatTemplate


class Dialects:
    """A second is made only when two are wanted at once."""

    def __init__(self, first: ChatTemplate, another: Callable[[], ChatTemplate], reasoning: Reasoning | None) -> None:
        self._another, self._reasoning = another, reasoning
        self._templates = [first]
        self._idle = [Dialect(first, reasoning)]
        self._lock = threading.Lock()

    @contextmanager
    def borrowed(self) -> Iterator[Dialect]:
        with self._lock:
            if not self._idle:
                self._templates.append(self._another())
                self._idle.append(Dialect(self._templates[-1], self._reasoning))
            dialect = self._idle.pop()
        try:
            yield dialect
        finally:
            with self._lock:
                self._idle.append(dialect)

    def close(self) -> None:
        for template in self._templates:
            template.close()
