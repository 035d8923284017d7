"""What a run has done, and what it has found wrong."""

import contextlib
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

HANG_SECONDS = 180  # only ends a wait that would have no end


class Finding(Exception):
    """Moebox has done something that the faults do not explain."""


class Findings:
    def __init__(self) -> None:
        self.wrong: list[str] = []
        self.done = Counter[str]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """The run goes on after what the block finds."""
        try:
            yield
        except Finding as finding:
            self._add(str(finding))
        except Exception:  # such as a reply that cannot even be read
            self._add(traceback.format_exc())

    def count(self, what: str, number: int = 1) -> None:
        with self._lock:
            self.done[what] += number

    def _add(self, text: str) -> None:
        self.wrong.append(text)
        print(f"{time.strftime('%H:%M:%S')} FOUND: {text}", flush=True)


def require(is_so: object, otherwise: str) -> None:
    if not is_so:
        raise Finding(otherwise)


def settle(complaints: Callable[[], Iterable[str]]) -> None:
    """Waits until there are none."""
    deadline = time.monotonic() + HANG_SECONDS
    while text := "; ".join(complaints()):
        require(time.monotonic() < deadline, text)
        time.sleep(0.25)
