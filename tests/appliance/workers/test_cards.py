"""A model is never moved off its cards unasked. The machines are described ones, and the workers fakes."""

from dataclasses import replace

import pytest

from appliance.outage import Outage
from appliance.planning import snapshot
from engine.modelfile.model import open_model
from engine.settings import Settings
from tests.support.shapes import described

DESKTOP = described("desktop-2080")
(FIRST,) = DESKTOP.gpus
SECOND = replace(FIRST, uuid="GPU-second")
LOST = replace(DESKTOP, gpus=(), notes=("No GPU is listed, because the NVIDIA driver did not start: Unknown Error.",))


@pytest.fixture
def machines(monkeypatch):
    """A list, whose last Machine is the one that is detected."""
    machines = [DESKTOP]
    monkeypatch.setattr(snapshot, "detect_machine", lambda: machines[-1])
    monkeypatch.setattr(snapshot, "measured", lambda machine, home: machine)
    return machines


@pytest.fixture
def plan(home, gguf_file):
    def plan(gpus=None):
        with snapshot.reserve(home, gguf_file, Settings(gpus=gpus), "m") as reserved:
            return reserved.plan

    return plan


def test_a_model_waits_for_a_driver_that_is_late_at_boot(rig, machines):
    run = rig.start("good")
    assert run.reaches("ready").plan.gpus
    rig.supervisor.close()
    machines.append(LOST)
    rig.supervise()
    failure = run.reaches("failed").failure
    assert "no longer lists the NVIDIA GeForce RTX 2080" in failure.cause and "Unknown Error" in failure.cause
    assert rig.supervisor.warnings()[0].startswith(failure.cause) and len(run.workers()) == 1
    machines.pop()
    assert run.is_ready_with_worker(2).plan.gpus


def test_the_user_may_ask_for_the_cpu_or_forget_the_cards(machines, plan, home):
    plan()
    machines.append(LOST)
    for gpus in (None, "all", "0", FIRST.uuid):
        with pytest.raises(Outage):
            plan(gpus)
    assert not plan("none").gpus
    home.cards_file.unlink()
    assert plan().fits


def test_of_the_cards_that_remain_only_a_uuid_can_choose(machines, plan):
    machines.append(replace(DESKTOP, gpus=(FIRST, SECOND)))
    plan()
    machines.append(replace(DESKTOP, gpus=(SECOND,)))
    assert [gpu.uuid for gpu in plan(SECOND.uuid).gpus] == [SECOND.uuid]
    for gpus in (None, "0"):
        with pytest.raises(Outage, match="RTX 2080"):
            plan(gpus)


def test_a_card_may_be_swapped_for_another(machines, plan):
    plan()
    machines.append(replace(DESKTOP, gpus=(SECOND,)))
    assert [gpu.uuid for gpu in plan().gpus] == [SECOND.uuid]


def test_a_card_that_was_never_in_reach_is_a_warning_in_the_plan(machines, home, gguf_file):
    note = "The NVIDIA GPU at PCI 0000:05:00.0 (device 0x1e82) is out of reach: give the container the card."
    machines.append(replace(LOST, notes=(note,)))
    warnings = [
        snapshot.preview(home, open_model(gguf_file), Settings(gpus=gpus), "m").warnings for gpus in (None, "none")
    ]
    assert [note in each for each in warnings] == [True, False]
