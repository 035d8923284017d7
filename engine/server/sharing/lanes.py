"""Takes each tenant's costly work one piece at a time, so that a flood queues behind itself and nobody else does."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from engine.server.errors import ApiError

MAX_LANES = 4  # tenants at work at once; each may take a core, and a template's memory


class Lanes:
    def __init__(self) -> None:
        self._open = threading.Semaphore(MAX_LANES)
        self._lanes: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    @contextmanager
    def of(self, tenant: bytes, disconnected: Callable[[], bool]) -> Iterator[None]:
        """Waits for its turn, and raises if the client has left by then."""
        with self._lock:
            lane = self._lanes.setdefault(tenant, threading.Lock())
        with lane, self._open:
            require_client(disconnected)
            yield


def require_client(disconnected: Callable[[], bool]) -> None:
    if disconnected():
        raise ApiError(499, "cancelled", "the client closed its connection", "keep it open until the reply ends")
