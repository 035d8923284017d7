"""Makes room for each model that is to load, one at a time and in the order in which they came."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from appliance.hardware.detect import Detect
from appliance.home import Home
from appliance.outage import Outage
from appliance.planning.sharing import Shares, Subject
from appliance.planning.snapshot import Snapshot, look, subject_of
from appliance.store import StoredModel
from appliance.workers.keeper import Keeper
from appliance.workers.patience import Patience
from appliance.workers.roster import Roster, set_to_run
from appliance.workers.runtime import order_of
from appliance.workers.traffic import Traffic
from appliance.workers.victims import choose_victims, is_much_the_same
from engine.errors import MoeboxError
from engine.planner.plan import Plan


@dataclass(frozen=True)
class Scene:
    """The supervisor's own, with the lock that guards them."""

    changed: threading.Condition
    keepers: Mapping[str, Keeper]
    roster: Roster
    traffic: Traffic

    def holders(self) -> dict[str, Keeper]:
        with self.changed:
            return {name: keeper for name, keeper in self.keepers.items() if keeper.held}

    def set_to_run(self) -> list[StoredModel]:
        with self.changed:
            return self.roster.set_to_run()


class Room:
    def __init__(
        self, scene: Scene, home: Home, host: Detect | None, patience: Patience, earlier: Sequence[StoredModel]
    ) -> None:
        """`earlier` is the library as the last daemon left it."""
        self._scene, self._home, self._host, self._patience = scene, home, host, patience
        self._queue: deque[object] = deque()
        self._group = _identity(set_to_run(earlier))  # that the running plans were made for
        self._shares: Shares | None = None
        self._has_group_changed = False

    @contextlib.contextmanager
    def made_for(self, keeper: Keeper) -> Iterator[Shares]:
        """Gives the shares that its plan must leave free. No other model is planned until the block ends."""
        with self._place_in_queue() as place:
            keeper.wait("Another model is ahead of it.", lambda: self._queue[0] is place)
            shares: Shares = ()
            while not keeper.stopping.is_set():
                if self._is_unsettled():
                    keeper.wait(
                        "It is planned once another model has loaded or stopped.", lambda: not self._is_unsettled()
                    )
                    continue
                shares = self._shares_beside(keeper.model.name)
                loading = [each for each in self._scene.holders().values() if each.ready_at is None]
                if not (victims := self._victims(keeper.model, shares)):
                    break
                note = f"It waits for the memory of {', '.join(each.model.name for each in victims)}."
                if awaited := [each for each in victims if each in loading]:  # much may change by then
                    keeper.wait(note, partial(_have_loaded, awaited))
                else:
                    self._evict(victims, keeper, note)
            yield shares

    def is_due_a_new_division(self) -> bool:
        has_changed = self._group != _identity(self._scene.set_to_run())
        return has_changed and not self._queue and not self._is_memory_moving()

    def divide_anew(self) -> None:
        with self._place_in_queue() as place:
            if self._queue[0] is place:  # or else the first does it
                self._divide()

    def preview(self, snapshot: Snapshot, subject: Subject, *, on_request: bool = False) -> Plan:
        """The plan that it would get if it were set to run, or else if a request started it."""
        without = self._scene.holders().keys() - self._pinned()
        others = [model for model in self._scene.set_to_run() if model.name != subject.name]
        if on_request or not others:
            return snapshot.plan(subject, without=without)
        shares = snapshot.divide([*_subjects(others), subject])
        return snapshot.plan(subject, without=without | {each.name for each in others}, shares=shares)

    def reloaded_by(self, changed: Sequence[StoredModel]) -> list[str]:
        """The other models that would be reloaded for a new share, if these were stored."""
        holders, stored = self._scene.holders(), self._scene.roster.models
        group = set_to_run((stored | {model.name: model for model in changed}).values())
        running = [model for model in group if model.name in holders]
        others = {model.name for model in running if order_of(model) == order_of(holders[model.name].model)}
        if others and set(_identity(group)) != set(_identity(set_to_run(stored.values()))):
            with contextlib.suppress(MoeboxError):
                snapshot = look(self._home, self._host)
                shares = snapshot.divide(_subjects(group)) if group[1:] else ()
                return [name for name in self._misfits(snapshot, running, holders, shares) if name in others]
        return []

    def is_full_for(self, model: StoredModel) -> bool:
        """No, if it cannot be planned at all, so that its keeper says why."""
        with contextlib.suppress(MoeboxError, OSError):
            return not look(self._home, self._host).plan(subject_of(model)).fits
        return False

    def _pinned(self) -> set[str]:
        return {name for name, model in self._scene.roster.models.items() if model.policy.pinned}

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[object]:
        place = object()
        with self._scene.changed:
            self._queue.append(place)
        try:
            yield place
        finally:
            with self._scene.changed:
                self._queue.remove(place)

    def _is_unsettled(self) -> bool:
        """Whether a division is due while a worker holds an unknown part of its memory."""
        group = self._scene.set_to_run()
        if len(group) < 2 or (self._shares is not None and self._group == _identity(group)):
            return False
        return self._is_memory_moving()

    def _is_memory_moving(self) -> bool:
        with self._scene.changed:
            for name, keeper in self._scene.holders().items():
                is_exiting = keeper.stopping.is_set() and not self._scene.traffic.is_answering(name)
                if _is_filling(keeper) or (is_exiting and _allocates(keeper.held)):
                    return True
        return False

    def _shares_beside(self, name: str) -> Shares:
        """A model that a request starts takes what is free, whoever's share that is."""
        shares = self._divide()
        with self._scene.changed:
            is_asked_for = bool(self._scene.traffic.of(name))
        is_set = name in (model.name for model in self._scene.set_to_run())
        return shares if name in (share.name for share in shares) or (is_set and not is_asked_for) else ()

    def _divide(self) -> Shares:
        group = self._scene.set_to_run()
        if self._group != (identity := _identity(group)):
            self._has_group_changed |= set(self._group) != set(identity)  # a pin changes only their order
            self._group, self._shares = identity, None
        if self._shares is None:
            holders = self._scene.holders()
            running = [model for model in group if model.name in holders and self._has_group_changed]
            shares: Shares = ()
            if running or group[1:]:
                snapshot = look(self._home, self._host)
                try:
                    shares = snapshot.divide(_subjects(group)) if group[1:] else ()
                except Outage:
                    return ()  # each meets it for itself, and the next try divides
                for name in self._misfits(snapshot, running, holders, shares):
                    self._close(holders[name], time.monotonic(), None)  # to be reloaded, once it has answered
            self._shares, self._has_group_changed = shares, False
        return self._shares

    def _misfits(
        self, snapshot: Snapshot, running: Sequence[StoredModel], holders: Mapping[str, Keeper], shares: Shares
    ) -> Iterator[str]:
        """Those whose share is no longer what they hold."""
        without = holders.keys() - self._pinned() | {model.name for model in running}
        for subject in _subjects(running):
            keeper = holders[str(subject.name)]
            with contextlib.suppress(MoeboxError):
                if (held := keeper.held) and not keeper.is_leaving:
                    due = snapshot.plan(subject, without=without, shares=shares)
                    if due.fits and not is_much_the_same(held, due):
                        yield keeper.model.name

    def _victims(self, model: StoredModel, shares: Shares) -> list[Keeper]:
        spare, dear, holders = self._candidates(model.name, {share.name for share in shares})
        if not (spare or dear):
            return []
        snapshot, subject = look(self._home, self._host), subject_of(model)
        names = choose_victims(lambda without: snapshot.plan(subject, without=without, shares=shares), spare, dear)
        return [holders[name] for name in names]

    def _candidates(self, name: str, members: set[str | None]) -> tuple[list[str], list[str], dict[str, Keeper]]:
        """Those that may go for speed, and those that go only of need. The longest idle is first in each."""
        spare, dear, scene = [], [], self._scene
        with scene.changed:
            holders, is_asked_for = scene.holders(), bool(scene.traffic.of(name))
            idle = {other: scene.traffic.idle_seconds(other, keeper.ready_at) for other, keeper in holders.items()}
            for other in sorted(holders, key=lambda other: (not holders[other].is_leaving, -idle[other], other)):
                keeper, model = holders[other], scene.roster.models.get(other)
                if not model or keeper.is_leaving or _is_filling(keeper):
                    spare.append(other)  # which are only waited for
                elif model.policy.pinned or (model.should_run and not is_asked_for):
                    continue
                elif not model.should_run and (name in members or idle[other] >= self._patience.stale):
                    spare.append(other)
                else:
                    dear.append(other)
        return spare, dear, holders

    def _evict(self, victims: Sequence[Keeper], keeper: Keeper, note: str) -> None:
        evicted = [each for each in victims if not each.is_leaving]
        for each in evicted:
            # It serves for as long as it took to load, or busy models would spend all their time changing places.
            stay = min(each.load_seconds, self._patience.stay)
            self._close(each, max(time.monotonic(), (each.ready_at or 0) + stay), keeper.model.name)
        keeper.wait(note, lambda: not any(each.held and each.is_leaving for each in victims))
        for each in evicted:
            self._close(each, math.inf, None)  # for any that is still there, since the newcomer has given up

    def _close(self, keeper: Keeper, at: float, evicted_for: str | None) -> None:
        with self._scene.changed:
            keeper.closes_at, keeper.evicted_for = at, evicted_for
            self._scene.changed.notify_all()


def _identity(group: Sequence[StoredModel]) -> list[tuple[str, bool]]:
    return [(order_of(model), model.path.exists()) for model in group]


def _is_filling(keeper: Keeper) -> bool:
    """Until it is ready, what it has allocated counts twice: as taken, and as promised."""
    return keeper.ready_at is None and _allocates(keeper.held)


def _allocates(plan: Plan | None) -> bool:
    """Whether it holds weights in anything but the page cache."""
    return bool(plan and (plan.gpus or plan.residence == "arenas"))


def _have_loaded(keepers: Sequence[Keeper]) -> bool:
    return all(each.ready_at or not each.held for each in keepers)


def _subjects(models: Sequence[StoredModel]) -> list[Subject]:
    """One that cannot be read is left out, and its own keeper says why."""
    subjects = []
    for model in models:
        with contextlib.suppress(MoeboxError, OSError):
            subjects.append(subject_of(model))
    return subjects
