"""How a layer of the engine says what it does for each kind of op."""

from collections.abc import Callable
from typing import TypeVar, get_args, get_type_hints

from engine.graph.ops import Op

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])


class OpTable(dict[type[Op], Callable[..., R]]):
    """An op inherits no entry, and there is no default: so one that was forgotten is an error, and not a guess."""

    def register(self, entry: F) -> F:
        """Enters a function for the kinds that its parameter `op` is annotated with."""
        kinds = get_type_hints(entry)["op"]
        self.update(dict.fromkeys(get_args(kinds) or [kinds], entry))
        return entry
