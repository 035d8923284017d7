"""The requests that each model is answering, or that wait for it. The supervisor's lock guards all of this."""

import math
import time
from dataclasses import dataclass, field


@dataclass(eq=False)
class Visit:
    name: str
    is_admins: bool = True
    arrived: float = field(default_factory=time.monotonic)
    is_seated: bool = False  # it has been given a worker
    has_waited: bool = False  # for a load, whose failure is then its own
    is_turned_away: bool = False  # the user stopped the model meanwhile


class Traffic:
    def __init__(self) -> None:
        self._visits: dict[str, set[Visit]] = {}
        self._left_at: dict[str, float] = {}

    def add(self, visit: Visit) -> None:
        self._visits.setdefault(visit.name, set()).add(visit)

    def remove(self, visit: Visit) -> None:
        self._visits[visit.name].discard(visit)
        self._left_at[visit.name] = time.monotonic()

    def of(self, name: str) -> set[Visit]:
        return self._visits.get(name, set())

    def is_answering(self, name: str) -> bool:
        return any(visit.is_seated for visit in self.of(name))

    def idle_seconds(self, name: str, ready_at: float | None) -> float:
        if ready_at is None or self.of(name):
            return 0
        return time.monotonic() - max(ready_at, self._left_at.get(name, -math.inf))
