"""Watches one worker, from its start until it is to stop or goes wrong."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from appliance.hardware.kernel_files import read_counters
from appliance.outage import Outage
from appliance.workers.endings import Endings
from appliance.workers.logs import Log
from appliance.workers.patience import Patience
from appliance.workers.queries import ask_status
from appliance.workers.runtime import Worker
from appliance.workers.stalls import has_moved, longest_step
from engine.server.spec import WorkerStatus

LOADING_POLL_SECONDS = 0.05
EXIT_POLL_SECONDS = 0.25


class Watch:
    def __init__(self, worker: Worker, endings: Endings, log: Log, patience: Patience, is_adopted: bool) -> None:
        self._worker, self._endings, self._log, self._patience = worker, endings, log, patience
        self._last: WorkerStatus | None = None
        self._asked_at = self._answered_at = self._moved_at = time.monotonic()
        self._is_silent, self._is_adopted = False, is_adopted
        self._memory_kills = _memory_kills()

    def reports(self, until: threading.Event) -> Iterator[WorkerStatus]:
        """Ends when `until` is set, and raises the cause when the worker ends, fails or stalls."""
        while not until.is_set():
            self._require_alive()
            if not self._was_ready or time.monotonic() - self._asked_at >= self._patience.report:
                if report := self._ask():
                    yield report
                self._require_movement()
            until.wait(min(EXIT_POLL_SECONDS, self._patience.report) if self._was_ready else LOADING_POLL_SECONDS)

    @property
    def _was_ready(self) -> bool:
        return self._last is not None and self._last.state == "ready"

    def _ask(self) -> WorkerStatus | None:
        self._asked_at, memory_kills = time.monotonic(), _memory_kills()
        report = ask_status(self._worker.socket)
        self._is_silent = report is None
        if report:
            if report.state == "failed":
                raise self._endings.of_failure(report, was_ready=self._was_ready)
            if has_moved(report, self._last):
                self._moved_at = self._asked_at
            self._last, self._answered_at, self._memory_kills = report, self._asked_at, memory_kills
        return report

    def _require_alive(self) -> None:
        try:
            exit = self._worker.exit()
        except Outage:
            if self._is_silent:
                raise
            return  # Docker can be restarted under a worker that goes on serving
        if exit:
            last_line = self._log.last_output()
            raise self._endings.of_exit(exit, last_line, kernel_killed=_memory_kills() > self._memory_kills)

    def _require_movement(self) -> None:
        still, patience, plan = self._asked_at - self._moved_at, self._patience, self._endings.plan
        if not self._was_ready:
            if self._is_adopted and not self._last and still > patience.greeting:
                raise self._endings.of_silence(patience.greeting)
            if still > patience.stall:
                raise self._endings.of_stalled_load(patience.stall, self._last.loaded_bytes if self._last else 0)
        elif self._is_silent:
            if self._asked_at - self._answered_at > patience.step:
                raise self._endings.of_silence(patience.step)
        elif still > longest_step(plan, patience):
            raise self._endings.of_stalled_step(still)


def _memory_kills() -> int:
    """The whole host's count. Docker's own flag is sometimes missed on cgroup v2, and a child process has none."""
    return read_counters(Path("/proc/vmstat")).get("oom_kill", 0)
