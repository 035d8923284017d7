"""Several models on one machine. The machines are described ones, and the workers fakes."""

import contextlib
import itertools
from dataclasses import replace
from unittest.mock import Mock

import pytest

from appliance.cli import fleet
from appliance.errors import Conflict
from appliance.planning import snapshot
from appliance.planning.sharing import split
from appliance.settings.policy import Policy
from appliance.workers.call import WorkerCall
from appliance.workers.runtime import Survivor, config_digest
from engine.settings import Settings
from tests.support.daemon import wait_for
from tests.support.shapes import QWEN3, described, shape_file
from tests.support.workers import two_gib_file, with_ram

SMALL = Settings(context=2048)


def use(monkeypatch, machine):
    monkeypatch.setattr(snapshot, "detect_machine", machine)


@pytest.fixture
def add(rig, monkeypatch):
    """Adds a model of 2 GiB to a machine with room for one."""
    use(monkeypatch, lambda: with_ram(3))

    def add(name, should_run=False, **policy):
        run = rig.add(name, two_gib_file(name), settings=SMALL, policy=Policy(**policy))
        if not should_run:
            rig.store.set_stopped(name, is_held=False)
        return run

    return add


@pytest.fixture
def snug(monkeypatch):
    """Room for two models of one file, with less than their whole contexts. A fake takes none of it."""
    use(monkeypatch, lambda: with_ram(2.5))
    monkeypatch.setattr(snapshot.Reservation, "mark_taken", lambda _: None)


@contextlib.contextmanager
def answering(rig, name):
    with rig.supervisor.request(name) as request:
        wait_for(lambda: rig.supervisor.route(request))
        yield


def ask(rig, *names):
    for name in names:
        with answering(rig, name):
            pass


def leave_running(rig, monkeypatch, run):
    """As a container that an earlier daemon started, with the machine to itself."""
    model = rig.store.model(run.name)
    plan = snapshot.take_snapshot(rig.home, None).alone(snapshot.plan_input(model))
    survivor = Survivor(rig.runtime.start(model, plan, run.log), config_digest(model), plan, False)
    monkeypatch.setattr(rig.runtime, "survivors", lambda: [survivor])
    wait_for(run.workers)
    return plan


def test_needs_come_before_wants():
    assert split(10, [1, 2], [3, 4]) == [3, 4]
    assert split(10, [1, 3], [9, 7]) == [5, 5]
    assert split(10, [5, 15], [30, 20]) == [2, 8]


def test_one_that_is_answering_stays_and_its_later_requests_wait_their_turn(rig, add):
    a, b = add("a"), add("b")
    rig.supervise(stay=0)
    with contextlib.ExitStack() as first, rig.supervisor.request("b") as for_b:
        first.enter_context(answering(rig, "a"))
        assert rig.supervisor.route(for_b) is None
        wait_for(lambda: b.status.note == "It waits for the memory of a.")
        with rig.supervisor.request("a") as later:
            assert (rig.supervisor.route(later), a.status.state, b.workers()) == (None, "ready", [])
            first.close()
            wait_for(lambda: rig.supervisor.route(for_b))
            assert rig.supervisor.route(later) is None and len(rig.alive()) == 1
            wait_for(lambda: a.status.note == "It waits for the memory of b.")
    wait_for(lambda: "gave up" in (a.status.note or "") or a.status.state == "ready")


def test_a_pinned_model_stays_and_the_request_says_what_is_short(rig, add):
    a, _ = add("a", should_run=True, pinned=True), add("b")
    rig.supervise(stay=0)
    a.reaches("ready")
    with pytest.raises(Conflict, match=r"b failed .*needs .* is available"):
        ask(rig, "b")
    rig.store.set_policy("a", Policy())
    rig.supervisor.reconcile()
    ask(rig, "b")
    assert (a.status.note, len(a.workers())) == ("It was unloaded to make room for b.", 1)


def test_a_stop_turns_away_the_requests_that_wait(rig):
    run = rig.start("hangs")
    with rig.supervisor.request("hangs") as request:
        assert rig.supervisor.route(request) is None
        rig.store.set_should_run("hangs", False)
        rig.supervisor.dismiss("hangs")
        with pytest.raises(Conflict, match="hangs was stopped"):
            rig.supervisor.route(request)
    run.reaches("stopped")


def test_a_stop_spares_a_request_that_is_still_on_its_way_to_the_worker(rig):
    run = rig.start("good")
    with answering(rig, "good"):
        run.stop()
        for _ in range(20):
            last = rig.supervisor.report("good")
            wait_for(lambda last=last: rig.supervisor.report("good") != last)
        assert "finished its requests" not in run.log.read()
    run.reaches("stopped")
    assert "finished its requests" in run.log.read()


def test_a_worker_that_hangs_while_it_finishes_its_requests_is_ended(rig, monkeypatch):
    monkeypatch.setattr("appliance.workers.timeouts.SLOWEST_STEP", 0)
    monkeypatch.setattr("appliance.workers.call.STATUS_SECONDS", 60)
    run = rig.start("stubborn", step=0.01)
    with answering(rig, "stubborn"), contextlib.closing(WorkerCall()) as call:
        socket = rig.supervisor.socket("stubborn")
        run.stop()
        call.send(socket, "POST", "/v1/x", b'{"then": "stall"}')
        run.reaches("stopped")
        assert not rig.alive()
    assert "a step of the model did not end" in run.log.read() and "trying again" not in run.log.read()


def test_of_two_that_no_longer_fit_together_the_pinned_one_runs(rig, add):
    a, b = add("a", should_run=True), add("b", should_run=True, pinned=True)
    rig.supervise()
    assert a.reaches("failed") and b.reaches("ready")


def test_a_reload_for_a_new_share_is_foreseen_and_a_pin_causes_none(rig, snug, monkeypatch):
    a, b = (rig.add(name, two_gib_file("a")) for name in "ab")
    rig.store.set_should_run("b", False)
    rig.supervise()
    a.reaches("ready")
    started = replace(rig.store.model("b"), should_run=True)
    assert [rig.supervisor.reloaded_by([each]) for each in (rig.store.model("b"), started)] == [[], ["a"]]
    rig.store.set_should_run("b", True)
    rig.supervisor.reconcile()
    assert a.is_ready_with_worker(2) and b.reaches("ready")

    use(monkeypatch, lambda: with_ram(30))
    rig.store.set_policy("b", Policy(pinned=True))
    rig.add("c", settings=Settings(context=64))
    rig.store.set_stopped("c", is_held=False)
    rig.supervisor.reconcile()
    ask(rig, "c", "a", "b")  # a load sees to any division that is due
    assert (len(a.workers()), len(b.workers())) == (2, 1)


def test_an_adopted_worker_makes_way_for_a_model_that_the_config_file_adds(rig, snug, monkeypatch):
    a = rig.add("a", two_gib_file("a"))
    alone, earlier = leave_running(rig, monkeypatch, a), rig.store.models()
    b = rig.add("b", two_gib_file("a"))
    rig.supervise(earlier)
    assert a.is_ready_with_worker(2).plan.context == b.reaches("ready").plan.context < alone.context


def test_an_adopted_worker_that_never_answers_is_replaced(rig, monkeypatch):
    run = rig.add("mute")
    leave_running(rig, monkeypatch, run)
    rig.supervise(greeting=0)
    wait_for(lambda: len(run.workers()) == 2)
    assert "did not answer" in run.log.read() and len(rig.alive()) == 1


def test_restart_outdated_replaces_those_workers_and_no_other(rig, monkeypatch, capsys):
    old = rig.add("old")
    leave_running(rig, monkeypatch, old)
    new = rig.start("new")
    assert [run.reaches("ready").outdated for run in (old, new)] == [True, False]

    def request(method, route):
        if route == "/api/v1/models":
            return [request(method, f"{route}/{run.name}") for run in (old, new)]
        name = route.split("/")[4]
        if method == "POST":
            rig.supervisor.restart(name)
        return {"name": name} | rig.supervisor.status(name).model_dump()

    monkeypatch.setattr(fleet.Client, "from_environment", lambda: Mock(request=request))
    for said in ("old is ready", "No worker is outdated"):
        fleet.restart(outdated=True)
        assert said in capsys.readouterr().out
    assert (len(old.workers()), len(new.workers())) == (2, 1)


@pytest.mark.slow
def test_a_card_is_shared_alike_in_any_order_and_after_a_reboot(rig, monkeypatch):
    desktop = described("desktop-2080")

    def machine():
        taken = (
            -snapshot.ReservationFolder(rig.home.promises).read().given_up().gpus.get(desktop.gpus[0].uuid, 0) // 2**20
        )
        return replace(desktop, gpus=(replace(desktop.gpus[0], free_mib=desktop.gpus[0].free_mib - taken),))

    def settled(*names):
        plans = [runs[name].status.plan for name in names if runs[name].status.state == "ready"]
        return len(plans) == len(names) and [[gpu.used_mib for gpu in plan.gpus] for plan in plans]

    use(monkeypatch, machine)
    runs = {
        name: rig.add(name, shape_file(QWEN3, layers=n, vocab=1024), settings=SMALL)
        for name, n in (("a", 24), ("b", 16))
    }
    rig.supervise()
    at_boot = wait_for(lambda: settled("a", "b"))
    assert all(at_boot) and 0.9 < sum(itertools.chain(*at_boot)) / desktop.gpus[0].free_mib <= 1
    for name, other in ("ab", "ba"):
        runs[name].stop()
        wait_for(lambda other=other: (alone := settled(other)) and alone[0][0] > 0.8 * desktop.gpus[0].free_mib)
        rig.store.set_should_run(name, True)
        rig.supervisor.reconcile()
        assert wait_for(lambda: settled("a", "b")) == at_boot
