"""Makes the store true: one keeper for each model that should run or is asked for, and none for any other."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

from appliance.errors import Conflict, Unavailable
from appliance.hardware.known_cards import card_warnings
from appliance.hardware.probe import recalled
from appliance.home import Home
from appliance.planning.sharing import Subject
from appliance.planning.snapshot import look, survey
from appliance.store import Store, StoredModel
from appliance.views import Status
from appliance.workers.departures import departure, has_closed
from appliance.workers.keeper import Keeper
from appliance.workers.patience import Patience
from appliance.workers.queries import ask_benchmark
from appliance.workers.room import Room, Scene
from appliance.workers.roster import Roster, Unloaded
from appliance.workers.runtime import Runtime, Survivor, order_of
from appliance.workers.traffic import Traffic, Visit
from engine.planner.machine import Machine
from engine.planner.plan import Plan
from engine.server.spec import Benchmark, WorkerStatus
from engine.version import build

USUAL_PATIENCE = Patience()

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        home: Home,
        store: Store,
        runtime: Runtime,
        patience: Patience = USUAL_PATIENCE,
        earlier: Sequence[StoredModel] | None = None,
    ) -> None:
        """`earlier` is the library that the last daemon's workers were planned for, if it may have changed since."""
        self.runtime_name = runtime.name
        self._home, self._store, self._runtime, self._patience = home, store, runtime, patience
        self._changed = threading.Condition()
        self._keepers: dict[str, Keeper] = {}
        self._given_up: dict[Keeper, float] = {}  # and when
        self._roster, self._traffic = Roster(), Traffic()
        self._roster.refresh(store.models())
        scene = Scene(self._changed, self._keepers, self._roster, self._traffic)
        self._room = Room(scene, home, runtime.host, patience, store.models() if earlier is None else earlier)
        self._closed = False
        self._warnings: tuple[float, tuple[str, ...]] | None = None
        build()
        with self._changed:
            self._adopt(runtime.survivors())
            self.reconcile()
        threading.Thread(target=self._tend, name="tend the models", daemon=True).start()

    def status(self, name: str) -> Status:
        with self._changed:
            keeper = self._keepers.get(name)
            if keeper is None:
                return Status(note=self._roster.note(name))
            return Status(state="stopping") if keeper.stopping.is_set() else keeper.status

    def socket(self, name: str) -> str | None:
        """Where the model's worker listens, if it is ready."""
        with self._changed:
            return self._keepers[name].socket if self.status(name).state == "ready" else None

    def report(self, name: str) -> WorkerStatus | None:
        """What the model's worker said last, if it has one."""
        with self._changed:
            return keeper.report if (keeper := self._keepers.get(name)) else None

    def names(self) -> list[str]:
        """Of the models that are not stopped."""
        with self._changed:
            return sorted(self._keepers)

    def restarts(self, name: str) -> int:
        """How many of its workers were replaced after going wrong, since the model was started."""
        with self._changed:
            return keeper.restarts if (keeper := self._keepers.get(name)) else 0

    def benchmark(self, name: str) -> Benchmark:
        with self.visit(name) as visit:
            if not (socket := self.socket(name)):
                raise Conflict(f"{name} is {self.status(name).state}", "measure it when it is ready")
            visit.is_seated = True
            return ask_benchmark(socket)

    def machine(self) -> Machine:
        """As a worker would find it."""
        return recalled(survey(self._runtime.host), self._home)

    def preview(self, subject: Subject, *, on_request: bool = False) -> Plan:
        """The plan that it would get if it were set to run, or else if a request started it."""
        return self._room.preview(look(self._home, self._runtime.host, probe=True), subject, on_request=on_request)

    def reloaded_by(self, changed: Sequence[StoredModel]) -> list[str]:
        """The other models that would be reloaded for a new share, if these were stored."""
        return self._room.reloaded_by(changed)

    def alone(self, subject: Subject) -> Plan:
        return look(self._home, self._runtime.host).alone(subject)

    def warnings(self) -> tuple[str, ...]:
        """Of cards that the host has and workers cannot. Waking the driver is slow, so the answer is kept a while."""
        if not self._warnings or time.monotonic() - self._warnings[0] > self._patience.outage:
            self._warnings = time.monotonic(), card_warnings(survey(self._runtime.host), self._home)
        return self._warnings[1]

    def reconcile(self, retry: str | None = None) -> None:
        """Call after each change to the store. Naming a model that has failed, or was unloaded, loads it again."""
        with self._changed:
            if retry:
                self._roster.forget(retry)
            self._follow_store(retry)

    def dismiss(self, name: str, *, now: bool = False) -> None:
        """Once it is no longer set to run. Requests that wait for it are refused, and `now` cuts off the others."""
        with self._changed:
            for visit in self._traffic.of(name):
                visit.is_turned_away = True
            self.reconcile(name)
            if now and (keeper := self._keepers.get(name)):
                keeper.stop(0)

    def restart(self, name: str) -> None:
        """Its worker finishes what it is answering, and later requests wait for the next."""
        with self._changed:
            if name not in self._roster.wanted():
                raise Conflict(f"{name} is not running", f"run `moebox start {name}`")
            keeper = self._keepers[name]
            if keeper not in self._given_up:
                self._stop(keeper)
            self._follow_store(name)

    @contextlib.contextmanager
    def visit(self, name: str, *, is_admins: bool = True) -> Iterator[Visit]:
        """A request, from its arrival to the end of its reply. A model is not unloaded while it answers one."""
        visit = Visit(name, is_admins)
        with self._changed:
            self._traffic.add(visit)
        try:
            yield visit
        finally:
            with self._changed:
                self._traffic.remove(visit)
                if (keeper := self._keepers.get(name)) and keeper.is_leaving:
                    self._changed.notify_all()

    def seat(self, visit: Visit) -> str | None:
        """The socket that may answer it, or None while its model is being loaded. Raises if that cannot be."""
        name = visit.name
        with self._changed:
            keeper, status = self._keepers.get(name), self.status(name)
            if keeper and status.state == "ready" and visit.arrived <= keeper.closes_at:
                if visit.is_admins or (keeper.report and keeper.report.has_tenants):
                    visit.is_seated = True
                    return keeper.socket
                self._replace_for_keys(keeper, status)
            is_wanted = name in self._roster.wanted()
            model = self._roster.models[name] if is_wanted else self._store.model(name)
            if model and model.is_held:
                raise model.refusal()
            if self._closed or visit.is_turned_away or not model or not (is_wanted or model.can_be_called):
                raise Conflict(f"{name} is {status.state}", f"run `moebox start {name}`")
            if keeper and status.failure:
                if keeper not in self._given_up:  # it is waiting out an outage
                    raise Unavailable(f"{name} cannot load for now ({status.failure.cause})", status.failure.remedy)
                is_old = time.monotonic() - self._given_up[keeper] > self._patience.recovery
                if visit.has_waited or not (keeper.was_refused or is_old):
                    raise Conflict(f"{name} failed ({status.failure.cause})", status.failure.remedy)
            if status.failure or not is_wanted:
                self._roster.call(name)
                self._follow_store(name)
            visit.has_waited = True
            return None

    def wait_until_stopped(self, name: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.status(name).state != "stopping")

    def close(self) -> None:
        """Leaves the store as it is, so that the next daemon adopts each worker that can outlive this one, and starts
        the others again.
        """
        with self._changed:
            self._closed = True
            self.reconcile()
            for keeper in self._keepers.values():
                keeper.stop(self._patience.shutdown, may_leave=True)
            self._changed.wait_for(lambda: not self._keepers)

    def _follow_store(self, retry: str | None = None) -> None:
        failed = {keeper.model.name for keeper in self._given_up} - {retry or ""}
        self._roster.refresh(() if self._closed else self._store.models(), failed)
        wanted = self._roster.wanted()
        for name, keeper in list(self._keepers.items()):
            has_changed = name not in wanted or order_of(keeper.model) != order_of(wanted[name])
            if keeper in self._given_up:
                if has_changed or name == retry:
                    del self._given_up[self._keepers.pop(name)]
            elif has_changed and not self._closed:
                self._stop(keeper)
            elif name == retry and keeper.status.state == "failed":
                keeper.retry()
        for name in sorted(wanted.keys() - self._keepers.keys()):
            self._employ(self._keeper(wanted[name]))
        self._changed.notify_all()

    def _stop(self, keeper: Keeper) -> None:
        if self._traffic.is_answering(keeper.model.name):
            keeper.finish(self._patience.drain)
        else:
            keeper.stop(self._patience.stop)

    def _replace_for_keys(self, keeper: Keeper, status: Status) -> None:
        """Its worker has one cache for everyone, from which a key could learn what others have sent."""
        if not keeper.report:  # it has only just ended
            return
        if not status.outdated:
            raise Conflict(
                f"the worker of {keeper.model.name} is too old to keep keys' prompts apart",
                "build its image from this version of Moebox, and restart the model",
            )
        keeper.note("reloading, since its worker is too old to keep keys' prompts apart")
        self._stop(keeper)

    def _adopt(self, survivors: list[Survivor]) -> None:
        models = self._roster.models.values()
        orders, keepers = {order_of(model): model for model in models}, []
        for survivor in survivors:
            model = orders.pop(survivor.order, None)
            if model and (model.should_run or (survivor.was_called and not model.is_held)):
                keepers.append(self._keeper(model, survivor))
            else:
                survivor.worker.remove()  # its clients went with its daemon, so it has nothing to finish
        for keeper in keepers:
            self._roster.call(keeper.model.name)
            self._employ(keeper)
        # An upgrade must not undo what requests had brought about.
        if guest := next((keeper.model.name for keeper in keepers if not keeper.model.should_run), None):
            for model in orders.values():
                if model.should_run and not model.policy.pinned and self._room.is_full_for(model):
                    self._roster.unload(model.name, Unloaded.to_make_room(guest))

    def _keeper(self, model: StoredModel, survivor: Survivor | None = None) -> Keeper:
        return Keeper(model, self._runtime, self._home, self._patience, self._room.made_for, survivor)

    def _employ(self, keeper: Keeper) -> None:
        self._keepers[keeper.model.name] = keeper
        threading.Thread(target=self._keep, args=(keeper,), name=f"keep {keeper.model.name}", daemon=True).start()

    def _keep(self, keeper: Keeper) -> None:
        status = keeper.run()
        with self._changed:
            keeper.status = status
            if keeper.stopping.is_set():
                del self._keepers[keeper.model.name]
            else:
                self._given_up[keeper] = time.monotonic()
            self._changed.notify_all()
            self._follow_store()

    def _tend(self) -> None:
        """Does what falls due with time, or with the end of a request."""
        while not self._closed:
            try:
                with self._changed:
                    self._changed.wait(self._patience.report)
                    for keeper in [] if self._closed else list(self._keepers.values()):
                        if keeper not in self._given_up:
                            self._retire_if_due(keeper)
                if not self._closed and self._room.is_due_a_new_division():
                    self._room.divide_anew()
            except Exception:
                log.exception("could not see to the models")

    def _retire_if_due(self, keeper: Keeper) -> None:
        name = keeper.model.name
        if keeper.stopping.is_set():
            self._stop(keeper)  # again, for it may have answered, or run out of time
        elif why := departure(keeper, self._roster.models[name], self._traffic, self._patience):
            keeper.note(why.note)
            self._roster.unload(name, why)
            self._follow_store()
        elif has_closed(keeper, self._traffic, self._patience):
            keeper.note("reloading, since the models that are set to run have changed, and its share with them")
            self._stop(keeper)
