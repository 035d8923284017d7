"""A piece of long work, as the thread that does it sees it: somewhere to report, and a way to be interrupted."""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from appliance.views import Failure, JobState, JobView, Progress, Stage
from engine.errors import escaped

RATE_SECONDS = 10  # a speed is over this long


class Interrupted(BaseException):
    """Not an Exception, so that no retry loop takes it for a failure."""


class Job:
    def __init__(self, model: str, source: str) -> None:
        self.view = JobView(id=secrets.token_hex(8), model=model, source=source)
        self.finished = threading.Event()
        self._interrupted = threading.Event()
        self._wake: Callable[[], None] | None = None
        self._samples: deque[tuple[float, int]] = deque()

    def again(self) -> "Job":
        """Another run of this job, under the same id."""
        job = Job(self.view.model, self.view.source)
        job.view = self.view.model_copy(update={"state": "running", "failure": None})
        return job

    def settle(self, source: str) -> None:
        self.view = self.view.model_copy(update={"source": source})

    def report(self, stage: Stage, done_bytes: int, total_bytes: int) -> None:
        self.check()
        progress = Progress(done_bytes=done_bytes, total_bytes=total_bytes)
        if stage != self.view.stage or done_bytes < self.view.progress.done_bytes:
            self._samples.clear()
        update = {"stage": stage, "progress": progress, "bytes_per_second": self._rate(done_bytes)}
        self.view = self.view.model_copy(update=update)

    def _rate(self, done_bytes: int) -> float | None:
        now = time.monotonic()
        self._samples.append((now, done_bytes))
        while len(self._samples) > 2 and self._samples[0][0] < now - RATE_SECONDS:
            self._samples.popleft()
        then, before = self._samples[0]
        return (done_bytes - before) / (now - then) if now - then >= 1 else None

    def warn(self, warnings: Sequence[str]) -> None:
        told = dict.fromkeys((*self.view.warnings, *map(escaped, warnings)))
        self.view = self.view.model_copy(update={"warnings": tuple(told)})

    def finish(self, state: JobState, failure: Failure | None = None) -> None:
        self.view = self.view.model_copy(update={"state": state, "failure": failure, "bytes_per_second": None})
        self.finished.set()

    @property
    def is_interrupted(self) -> bool:
        return self._interrupted.is_set()

    def interrupt(self) -> None:
        self._interrupted.set()
        if wake := self._wake:
            with contextlib.suppress(OSError):  # what it would end has just ended by itself
                wake()

    def check(self) -> None:
        if self.is_interrupted:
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
