"""Keeps one model running: plans it, starts a worker, watches it, and tries again after a crash."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass

from pydantic import ValidationError

from appliance.children import describe_exit
from appliance.home import Home
from appliance.planning import reserve, vram_was_taken
from appliance.promises import Promise
from appliance.store import StoredModel
from appliance.views import Failure, Progress, Status
from appliance.workers.call import BROKEN, WorkerCall
from appliance.workers.logs import Log
from appliance.workers.runtime import Runtime, Worker
from engine.errors import MoeboxError
from engine.planner.plan import Plan
from engine.server.spec import DRAIN_SECONDS, WorkerStatus
from engine.units import format_bytes

LOADING_POLL_SECONDS = 0.05
READY_POLL_SECONDS = 0.25
STATUS_SECONDS = 1
STARTING = Status(state="loading", progress=Progress())

daemon_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    stall: float = 180  # a load may take any time, so long as it moves
    stop: float = DRAIN_SECONDS + 5  # from SIGTERM to SIGKILL
    shutdown: float = 3  # the same, when the daemon itself is ending
    back_off: tuple[float, ...] = (1, 2, 4)  # before each new try
    recovery: float = 600  # a worker that has served this long has its earlier crashes forgiven


class Crash(MoeboxError):
    """A worker's end that another try may not meet."""

    def __init__(self, cause: str, remedy: str, served_seconds: float) -> None:
        super().__init__(cause, remedy)
        self.served_seconds = served_seconds


class Keeper:
    def __init__(self, model: StoredModel, runtime: Runtime, home: Home, patience: Patience) -> None:
        self.model = model
        self.status = STARTING
        self.socket: str | None = None
        self.stopping = threading.Event()
        self._runtime, self._home, self._patience = runtime, home, patience
        self._log = Log(home.log_file(model.name))
        self._kill_at = float("inf")

    def stop(self, seconds: float) -> None:
        """Has the worker asked to exit, and killed if it is still there in that long."""
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self.stopping.set()

    def run(self) -> Status:
        """Returns, with no worker left, when it is stopped or has given up."""
        try:
            self._run_through_crashes()
        except MoeboxError as error:
            failure = Failure.of(error)
        except Exception as error:
            daemon_log.exception("the supervisor of %s met a bug", self.model.name)
            failure = Failure.of_bug(error)
        else:
            self._note("stopped")
            return Status()
        self._note(f"failed: {failure.cause}: {failure.remedy}")
        return Status(state="failed", failure=failure)

    def _run_through_crashes(self) -> None:
        crashes: list[Crash] = []
        while not self.stopping.is_set():
            try:
                self._plan_and_run()
            except Crash as crash:
                if crash.served_seconds >= self._patience.recovery:
                    crashes.clear()
                crashes.append(crash)
                if len(crashes) > len(self._patience.back_off):
                    raise crashes[0] from None  # the later ones are often only its echo
                wait = self._patience.back_off[len(crashes) - 1]
                self._note(f"{crash.cause}; trying again in {wait:g} s")
                self.stopping.wait(wait)

    def _plan_and_run(self) -> None:
        """Another program may take VRAM between planning and loading. That earns one new plan."""
        for is_last_plan in (False, True):
            with reserve(self._home, self.model.path, self.model.settings, self.model.name) as reserved:
                reserved.plan.require_fit()
                self.socket = None
                try:
                    self._run_worker(reserved.plan, reserved.promise)
                    return
                except MoeboxError:
                    if is_last_plan or self.socket or not vram_was_taken(reserved.plan):
                        raise
            self._note("another program took VRAM during the load; planning again from what is free now")

    def _run_worker(self, plan: Plan, promise: Promise | None) -> None:
        self._note(f"starting: threads {plan.threads}, kernels {plan.isa}, context {plan.context}")
        for warning in plan.warnings:
            self._note(f"warning: {warning}")
        worker = self._runtime.start(self.model, plan, self._log)
        try:
            self._load(worker, plan)
            if promise:
                promise.mark_taken()
            ready_at = time.monotonic()
            while not self.stopping.wait(READY_POLL_SECONDS):
                self._require_alive(worker, time.monotonic() - ready_at)
            worker.terminate()
            while worker.exit_status() is None and time.monotonic() < self._kill_at:
                time.sleep(LOADING_POLL_SECONDS)
        finally:
            self.status = STARTING
            worker.remove()

    def _load(self, worker: Worker, plan: Plan) -> None:
        """Returns when the worker is ready, or is to stop."""
        progress, moved_at = Progress(), time.monotonic()
        while not self.stopping.wait(LOADING_POLL_SECONDS):
            self._require_alive(worker, 0)
            report = _ask_status(worker)
            if report and report.state == "ready":
                self.socket = worker.socket
                self._note("ready")
                self.status = Status(state="ready", degraded=report.degraded, plan=plan)
                return
            if report and report.state == "failed":
                raise MoeboxError(report.cause or "the worker cannot load the model", report.remedy or self._see_log())
            if report and report.loaded_bytes != progress.done_bytes:
                moved_at = time.monotonic()
            if report:
                progress = Progress(done_bytes=report.loaded_bytes, total_bytes=report.total_bytes)
            self.status = Status(state="loading", progress=progress, plan=plan)
            if time.monotonic() - moved_at > self._patience.stall:
                raise MoeboxError(
                    f"loading stood still for {self._patience.stall:g} s, at {format_bytes(progress.done_bytes)}",
                    f"check the disk that holds {self.model.path}, and {self._see_log()}",
                )

    def _require_alive(self, worker: Worker, served_seconds: float) -> None:
        status = worker.exit_status()
        if status is not None:
            # After a signal, the last line has nothing to do with the end.
            last_line = self._log.read().rstrip().rpartition("\n")[2] if status > 0 else ""
            cause = f"the worker {describe_exit(status)}" + (f" ({last_line:.300})" if last_line else "")
            raise Crash(cause, self._see_log(), served_seconds)

    def _see_log(self) -> str:
        return f"see `moebox logs {self.model.name}`"

    def _note(self, message: str) -> None:
        self._log.note(message)
        daemon_log.info("%s: %s", self.model.name, message)


def _ask_status(worker: Worker) -> WorkerStatus | None:
    with contextlib.closing(WorkerCall(STATUS_SECONDS)) as call, contextlib.suppress(*BROKEN, ValidationError):
        call.send(worker.socket, "GET", "/status")
        return WorkerStatus.model_validate_json(call.response().read())
    return None
