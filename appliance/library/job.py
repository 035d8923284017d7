"""A piece of long work, as the thread that does it sees it: somewhere to report, and a way to be interrupted."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence

from appliance.views import Failure, JobState, JobView, Progress, Stage
from engine.errors import escaped


class Interrupted(BaseException):
    """Not an Exception, so that no retry loop takes it for a failure."""


class Job:
    def __init__(self, model: str, source: str) -> None:
        self.view = JobView(id=secrets.token_hex(8), model=model, source=source)
        self.finished = threading.Event()
        self._interrupted = threading.Event()
        self._wake: Callable[[], None] | None = None

    def report(self, stage: Stage, done_bytes: int, total_bytes: int) -> None:
        self.check()
        progress = Progress(done_bytes=done_bytes, total_bytes=total_bytes)
        self.view = self.view.model_copy(update={"stage": stage, "progress": progress})

    def warn(self, warnings: Sequence[str]) -> None:
        self.view = self.view.model_copy(update={"warnings": (*self.view.warnings, *map(escaped, warnings))})

    def finish(self, state: JobState, failure: Failure | None = None) -> None:
        self.view = self.view.model_copy(update={"state": state, "failure": failure})
        self.finished.set()

    def interrupt(self) -> None:
        self._interrupted.set()
        if wake := self._wake:
            with contextlib.suppress(OSError):  # what it would end has just ended by itself
                wake()

    def check(self) -> None:
        self.sleep(0)

    def sleep(self, seconds: float) -> None:
        if self._interrupted.wait(seconds):
            raise Interrupted

    @contextlib.contextmanager
    def woken_by(self, wake: Callable[[], None]) -> Iterator[None]:
        """For a block that waits on a socket or a child: an interruption calls `wake` to end the wait."""
        self._wake = wake
        try:
            self.check()
            yield
        finally:
            self._wake = None
        self.check()
