"""What every runtime must do with workers that misbehave."""

import signal

import pytest

from appliance.workers import watch
from appliance.workers.logs import MAX_FILE_BYTES, MAX_LINE_BYTES
from engine.settings import Settings
from tests.support import fake_worker
from tests.support.daemon import wait_for


@pytest.fixture(params=["process", pytest.param("docker", marks=pytest.mark.slow)])
def runtime_name(request):
    return request.param


@pytest.mark.parametrize(("name", "seconds"), [("good", 60), ("stubborn", 0.2)])
def test_a_worker_stops_by_sigterm_or_else_sigkill(rig, name, seconds):
    run = rig.start(name, stop=seconds)
    assert run.reaches("ready").plan.fits
    run.stop()
    assert rig.supervisor.socket(name) is None
    run.reaches("stopped")
    assert not rig.alive() and len(run.workers()) == 1
    assert ("finished its requests" in run.log.read()) == (name == "good")


def test_a_slow_load_is_never_timed_out(rig):
    run = rig.start("slow", stall=3)  # the whole load takes longer than this
    progress = wait_for(lambda: (now := run.status.progress).done_bytes and now)
    assert progress.total_bytes == fake_worker.SLOW_STEPS
    run.reaches("ready")


@pytest.mark.parametrize("name", ["hangs", "mute"])
def test_a_load_that_stands_still_fails(rig, name):
    assert "loading stood still" in rig.start(name, stall=0.5).reaches("failed").failure.cause
    assert not rig.alive()


def test_crashes_are_retried_and_the_first_is_reported(rig):
    run = rig.start("crashes", back_off=(0, 0.01))
    failure = run.reaches("failed").failure
    first, _, _ = run.workers()
    assert failure.cause == f"the worker exited with status 1 (error of {first})"
    assert [run.log.read().count(f"trying again in {wait} s") for wait in (0, 0.01)] == [1, 1]
    assert rig.supervisor.restarts() == {"crashes": 2} and not rig.alive()


def test_a_workers_own_refusal_is_not_retried(rig):
    run = rig.start("refuses")
    assert run.reaches("failed").failure.model_dump() == {"cause": "the weights are wrong", "remedy": "mend them"}
    assert len(run.workers()) == 1 and not rig.alive()


def test_each_kind_of_crash_is_named_and_healed(rig, monkeypatch):
    monkeypatch.setattr(watch, "_memory_kills", lambda: 0)  # it counts the whole host's, and other tests cause some
    run = rig.start("good", back_off=(0,) * 5)
    crashes = {
        "exited with status 9": {"then": "die"},
        "was killed": {"then": "signal", "number": signal.SIGKILL},
        "died of signal 7 (Bus error)": {"then": "signal", "number": signal.SIGBUS},
        "met a CUDA error: an illegal address": {"then": "fault"},
    }
    for count, (words, order) in enumerate(crashes.items(), start=2):
        run.tell(**order)
        run.is_ready_with_worker(count)
        assert f"the worker {words}" in run.log.read()
    assert len(rig.alive()) == 1


def test_an_illegal_instruction_is_not_retried(rig):
    run = rig.start("good")
    run.tell("signal", number=signal.SIGILL)
    failure = run.reaches("failed").failure
    assert "illegal instruction" in failure.cause and "moebox doctor" in failure.remedy
    assert len(run.workers()) == 1


def test_a_worker_that_hangs_while_serving_is_replaced(rig):
    run = rig.start("good", step=0.3, back_off=())
    run.tell("freeze")
    assert "did not answer" in run.reaches("failed").failure.cause
    assert not rig.alive()


def test_new_settings_restart_the_worker(rig):
    run = rig.start("good")
    run.reaches("ready")
    before = rig.alive()
    rig.store.set_settings("good", Settings(context=96))
    rig.supervisor.reconcile()
    assert run.is_ready_with_worker(2).plan.context == 96
    assert len(rig.alive()) == 1 and rig.alive() != before


def test_a_flooded_log_is_bounded_and_keeps_its_end(rig):
    run = rig.start("floods")
    run.reaches("ready")
    wait_for(lambda: "the flood is over" in run.log.read())
    assert len(run.log.read()) <= 2 * (MAX_FILE_BYTES + MAX_LINE_BYTES)


def test_a_worker_gets_a_kernel_cache_and_no_secret(rig, monkeypatch):
    for name in ("MOEBOX_API_KEY", "HF_TOKEN", "MODELSCOPE_API_TOKEN"):
        monkeypatch.setenv(name, "hush")
    environment = rig.start("good").tell()["environment"]
    assert environment["MOEBOX_KERNEL_CACHE"] and "hush" not in environment.values()
