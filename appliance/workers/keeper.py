"""Keeps one model running: adopts its worker or plans and starts one, and tries again after a crash."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from appliance.home import Home
from appliance.outage import Outage
from appliance.planning.promises import Promise
from appliance.planning.sharing import Shares
from appliance.planning.snapshot import renew, reserve, vram_was_taken
from appliance.store import StoredModel
from appliance.views import Failure, Progress, Status
from appliance.workers.endings import Crash, Endings, VramShortage
from appliance.workers.files import LoadedFiles, require_files
from appliance.workers.logs import Log
from appliance.workers.patience import Patience
from appliance.workers.runtime import Runtime, Survivor, Worker
from appliance.workers.stopping import drain
from appliance.workers.watch import Watch
from engine.errors import MoeboxError
from engine.planner.plan import Plan
from engine.server.spec import WorkerStatus
from engine.version import build

STARTING = Status(state="loading", progress=Progress())
WAIT_POLL_SECONDS = 0.05

MakeRoom = Callable[["Keeper"], AbstractContextManager[Shares]]

daemon_log = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self,
        model: StoredModel,
        runtime: Runtime,
        home: Home,
        patience: Patience,
        make_room: MakeRoom,
        survivor: Survivor | None = None,
    ) -> None:
        self.model = model
        self.status = STARTING
        self.socket: str | None = None
        self.report: WorkerStatus | None = None
        self.restarts = 0
        self.stopping = threading.Event()
        self.held: Plan | None = survivor.plan if survivor else None  # for as long as its memory is promised
        self.load_seconds = 0.0
        self.closes_at = math.inf  # a request that comes later is for its next worker
        self.evicted_for: str | None = None  # a model; with none, it closes only to be planned again
        self.is_waiting = False  # for room
        self.was_refused = False  # for want of room
        self._make_room = make_room
        self._runtime, self._home, self._patience = runtime, home, patience
        self._log = Log(home.log_file(model.name))
        self._woken = threading.Event()
        self._is_to_exit = threading.Event()  # later than `stopping`, if it has requests to finish
        self._kill_at = math.inf
        self._may_leave = False
        self.ready_at: float | None = None  # of the latest worker
        self._noted_in_vain: list[str] = []  # so that the tries of a long outage do not fill the log
        self._awaited: Failure | None = None  # for the same reason
        # Promised here, before any keeper plans.
        self._adopted = survivor and (survivor, renew(home, model.path, model.name, survivor.plan))

    @property
    def is_leaving(self) -> bool:
        return self.stopping.is_set() or self.closes_at < math.inf

    def wait(self, note: str, is_over: Callable[[], bool]) -> None:
        """For room, or until it is stopped."""
        while not is_over() and not self.stopping.wait(WAIT_POLL_SECONDS):
            self.status, self.is_waiting = STARTING.model_copy(update={"note": note}), True
        if self.is_waiting:
            self.status, self.is_waiting = STARTING, False

    def stop(self, seconds: float, *, may_leave: bool = False) -> None:
        """Has the worker asked to exit, and killed if it is still there in that long; or left for the next daemon."""
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self._may_leave = may_leave and not self.stopping.is_set()
        self.stopping.set()
        self._is_to_exit.set()
        self._woken.set()

    def finish(self, seconds: float) -> None:
        """Lets the worker go on with its requests until `stop`, or until a later call finds that this long is over.

        It is watched meanwhile, since one that hangs keeps the cores from the others. It gets no signal yet, since it
        would refuse a request that is still on its way.
        """
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self.stopping.set()
        self._woken.set()
        if time.monotonic() >= self._kill_at:
            self.stop(0)

    def retry(self) -> None:
        """Cuts short the wait for an outage to end."""
        self.status = STARTING
        self._woken.set()

    def run(self) -> Status:
        """Returns, with no worker in its care, when it is stopped or has given up."""
        try:
            self._run_through_crashes()
        except MoeboxError as error:
            failure = Failure.of(error)
        except Exception as error:
            daemon_log.exception("the supervisor of %s met a bug", self.model.name)
            failure = Failure.of_bug(error)
        else:
            return Status()
        self.note(f"failed: {failure.cause}: {failure.remedy}")
        return Status(state="failed", failure=failure)

    def _run_through_crashes(self) -> None:
        if self._adopted:
            self._adopt(*self._adopted)
        crashes: list[MoeboxError] = []
        while not self.stopping.is_set():
            self.ready_at, self.closes_at = None, math.inf
            self._woken.clear()
            try:
                self._plan_and_run()
            except Outage as outage:
                crashes.clear()  # they were its first signs
                self._wait_out(outage)
            except MoeboxError as error:
                if self.ready_at and time.monotonic() - self.ready_at >= self._patience.recovery:
                    crashes.clear()  # whatever ended it, it is not bound to happen again
                elif not isinstance(error, Crash):
                    raise
                crashes.append(error)
                if len(crashes) > len(self._patience.back_off):
                    raise crashes[0] from None  # the later ones are often only its echo
                wait = self._patience.back_off[len(crashes) - 1]
                self.note(f"{error.cause}; trying again in {wait:g} s")
                self.restarts += 1
                self.stopping.wait(wait)

    def _adopt(self, survivor: Survivor, promise: Promise | None) -> None:
        self.note("adopted the worker of an earlier daemon")
        try:
            self._attend(survivor.worker, survivor.plan, promise, is_adopted=True)
        except MoeboxError as error:
            self.note(f"{error.cause}; starting another")
            self.restarts += 1
        finally:
            if promise:
                promise.release()
            self.held = None

    def _wait_out(self, outage: Outage) -> None:
        failure = Failure(cause=outage.cause, remedy=f"{outage.remedy}. Moebox keeps trying meanwhile")
        if failure != self._awaited:
            self.note(f"waiting: {outage}")
        self.status, self._awaited = Status(state="failed", failure=failure), failure
        if not self.stopping.is_set():
            self._woken.wait(self._patience.outage)

    def _plan_and_run(self) -> None:
        """Another program may take VRAM between planning and loading. That earns one new plan."""
        model, host = self.model, self._runtime.host
        require_files(model, self._home)
        for is_last_plan in (False, True):
            with contextlib.ExitStack() as holding:
                holding.callback(setattr, self, "held", None)
                with self._make_room(self) as shares:
                    if self.stopping.is_set():
                        return
                    reserving = reserve(self._home, model.path, model.settings, model.name, host=host, shares=shares)
                    reserved = holding.enter_context(reserving)
                    plan = reserved.plan
                    self.was_refused = not plan.fits
                    plan.require_fit()
                    self.held = plan
                worker = self._start(plan)
                try:
                    self._attend(worker, plan, reserved.promise)
                    return
                except MoeboxError as error:
                    if is_last_plan or self.ready_at or not (isinstance(error, VramShortage) or vram_was_taken(plan)):
                        raise
            self.note("another program took VRAM during the load; planning again from what is free now")

    def _start(self, plan: Plan) -> Worker:
        notes = [f"starting: threads {plan.threads}, kernels {plan.isa}, context {plan.context}"]
        notes += [f"warning: {warning}" for warning in plan.warnings]
        if notes != self._noted_in_vain:
            for note in notes:
                self.note(note)
        self._noted_in_vain = notes
        worker = self._runtime.start(self.model, plan, self._log)
        self._noted_in_vain, self._awaited = [], None
        return worker

    def _attend(self, worker: Worker, plan: Plan, promise: Promise | None, *, is_adopted: bool = False) -> None:
        self.status, is_left = STARTING.model_copy(update={"plan": plan}), False
        began, watch = time.monotonic(), Watch(worker, Endings(self.model, plan), self._log, self._patience, is_adopted)
        files = LoadedFiles(self.model)
        try:
            for report in watch.reports(self._is_to_exit):
                self.report = report
                # One that this daemon started is the newest that there is, whatever it says.
                known = Status(plan=plan, version=report.version, outdated=is_adopted and report.version != build())
                if report.state == "loading":
                    progress = Progress(done_bytes=report.loaded_bytes, total_bytes=report.total_bytes)
                    self.status = known.model_copy(update={"state": "loading", "progress": progress})
                    continue
                if not self.ready_at:
                    if promise:
                        promise.mark_taken()
                    self.socket, self.ready_at = worker.socket, time.monotonic()
                    self.load_seconds = self.ready_at - began
                    self.note(f"ready, with another version, {report.version}" if known.outdated else "ready")
                self.status = known.model_copy(
                    update={"state": "ready", "degraded": report.degraded, "note": files.note()}
                )
            if not (is_left := self._may_leave and worker.leave()):
                drain([worker], lambda: self._kill_at)
        except MoeboxError as error:
            if not self.stopping.is_set():
                raise
            self.note(error.cause)
        finally:
            self.status, self.report = STARTING, None
            if not is_left:
                worker.remove()
        self.note("left running, for the next daemon to adopt" if is_left else "stopped")

    def note(self, message: str) -> None:
        self._log.note(message)
        daemon_log.info("%s: %s", self.model.name, message)
