"""The one thread that writes the workers' state. It takes an event, calls `decide`, and starts what that asks for."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from appliance.workers.actions import Effect, Note
from appliance.workers.decide import settle
from appliance.workers.state import Desired, State, WorkerState
from appliance.workers.timeouts import Timeouts

Result = TypeVar("Result")


class Draft:
    """What an event may change. No other thread sees it until `decide` has had its say."""

    def __init__(self, state: State, desired: Desired, now: float) -> None:
        self.workers, self.division, self.desired, self.now = dict(state.workers), state.division, desired, now
        self.notes: list[Note] = []


class Loop:
    def __init__(self, timeouts: Timeouts, carry_out: Callable[[Effect], None]) -> None:
        """`carry_out` must not block."""
        self.state, self.desired = State(), Desired()  # any thread may read them
        self._timeouts, self._carry_out = timeouts, carry_out
        self._thread = ThreadPoolExecutor(1, "supervisor")
        self._changed = threading.Condition()

    def send(self, event: Callable[[Draft], Result]) -> Result:
        """Returns, or raises, what the event does, once its consequences are under way."""
        return self._thread.submit(self._step, event).result()

    def update(self, name: str, change: Callable[[WorkerState], WorkerState]) -> None:
        self.send(lambda draft: draft.workers.update({name: change(draft.workers[name])}))

    def wait_until(self, condition: Callable[[State], bool], seconds: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: condition(self.state), seconds)

    def _step(self, event: Callable[[Draft], Result]) -> Result:
        result = event(draft := Draft(self.state, self.desired, time.monotonic()))
        state, effects = settle(State(draft.workers, draft.division), draft.desired, draft.now, self._timeouts)
        # Notes first, so that whoever sees a new state finds its cause in the log.
        for note in (*draft.notes, *(each for each in effects if isinstance(each, Note))):
            self._carry_out(note)
        with self._changed:
            self.state, self.desired = state, draft.desired
            self._changed.notify_all()
        for effect in effects:
            if not isinstance(effect, Note):
                self._carry_out(effect)
        return result
