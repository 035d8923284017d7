"""The supervisor with its threads and fake workers, where the runtime makes no difference."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from appliance.errors import Conflict
from appliance.planning import snapshot
from appliance.services import Services
from appliance.store import StoredModel
from appliance.workers import watch
from appliance.workers.call import WorkerCall
from appliance.workers.files import LoadedFiles
from appliance.workers.logs import MAX_FILE_BYTES, Log
from appliance.workers.process import ProcessRuntime
from engine.errors import MoeboxError
from engine.planner.machine import Limits
from engine.server.sharing.core_locks import CoreLocks
from engine.settings import Settings
from tests.support.daemon import wait_for


def test_a_failed_model_stays_so_until_it_is_asked_for_again(rig):
    run = rig.start("crashes", back_off=())
    run.reaches("failed")
    rig.supervisor.reconcile()
    assert run.status.state == "failed"
    rig.supervisor.reconcile(retry="crashes")
    run.reaches("failed")
    assert len(run.workers()) == 2


def test_a_model_waits_for_a_disk_that_is_mounted_late(rig, tmp_path):
    run = rig.start("good", tmp_path / "disk/late.gguf")
    assert "late.gguf is not there" in run.reaches("failed").failure.cause
    assert not run.workers()
    (tmp_path / "staged").mkdir()
    shutil.copy(rig.path, tmp_path / "staged/late.gguf")
    (tmp_path / "staged").rename(tmp_path / "disk")
    run.reaches("ready")
    assert run.log.read().count("waiting:") == 1


def test_only_a_file_that_is_not_written_over_is_said_to_serve_on(gguf_file, tmp_path):
    path = shutil.copyfile(gguf_file, tmp_path / "m.gguf")
    files = LoadedFiles(StoredModel("m", str(path), path, 1, "granitemoe"))
    os.utime(path, ns=(0, 0))
    assert files.note() == f"{path} has been written over. The next request fails, and restarts it."
    path.unlink()
    assert "are served until it restarts" in files.note()


def test_a_wait_is_cut_short_by_a_start_and_by_a_stop(rig, tmp_path):
    late, never = rig.add("good", tmp_path / "late.gguf"), rig.add("other", tmp_path / "never.gguf")
    rig.supervise(outage=600)
    late.reaches("failed"), never.reaches("failed")
    shutil.copy(rig.path, tmp_path / "late.gguf")
    rig.supervisor.reconcile(retry="good")
    never.stop()
    late.reaches("ready"), never.reaches("stopped")


def test_what_does_not_fit_is_refused_and_not_remembered(home, store, gguf_file, monkeypatch):
    small = dataclasses.replace(snapshot.detect_machine(), limits=Limits(memory_mib=16))
    monkeypatch.setattr(snapshot, "detect_machine", lambda: small)
    model = StoredModel("m", str(gguf_file), gguf_file, 1, "granitemoe")
    store.add_model(model)
    with contextlib.closing(Services(home, store, ProcessRuntime(home.sockets))) as services:
        for ask in (
            lambda: services.models.start("m"),
            lambda: services.models.set_settings("m", Settings(context=64)),
        ):
            with pytest.raises(MoeboxError, match=r"needs .* MiB of memory and 16\.0 MiB is available"):
                ask()
        assert store.models() == [model] and services.models.get("m").state == "stopped"


def test_a_step_that_stands_still_is_told_from_steps_that_move_and_from_idleness(rig, monkeypatch):
    monkeypatch.setattr("appliance.workers.timeouts.SLOWEST_STEP", 0)
    monkeypatch.setattr("appliance.workers.call.STATUS_SECONDS", 60)
    run = rig.start("good", step=0.01, back_off=())
    for then in (None, "work"):
        run.tell(then)
        for _ in range(3):
            last = rig.supervisor.report("good")
            wait_for(lambda last=last: rig.supervisor.report("good") != last)
        assert run.status.state == "ready"
    run.tell("stall")
    assert "a step of the model did not end" in run.reaches("failed").failure.cause


@pytest.mark.slow
def test_a_load_that_moves_without_reading_is_never_timed_out(rig):
    rig.start("compiles", stall=3).reaches("ready")


def test_a_kill_by_the_kernel_is_told_from_any_other(rig, monkeypatch):
    kills = itertools.count()
    monkeypatch.setattr(watch, "_memory_kills", lambda: next(kills))
    run = rig.start("good", back_off=())
    run.tell("signal", number=signal.SIGKILL)
    assert "ran out of memory, and the kernel killed it" in run.reaches("failed").failure.cause


def test_vram_that_the_worker_finds_gone_earns_one_new_plan(rig):
    run = rig.start("short of vram")
    assert run.reaches("failed").failure.cause == "2 GiB of VRAM went"
    assert (len(run.workers()), run.log.read().count("planning again")) == (2, 1)


def test_only_a_ready_model_is_measured(rig):
    run = rig.start("good")
    run.reaches("ready")
    assert (rig.supervisor.benchmark("good").decode_tps, rig.supervisor.report("good").version) == (20, "fake")
    run.stop()
    with pytest.raises(Conflict, match="good is stop"):
        rig.supervisor.benchmark("good")


def test_a_link_in_a_sockets_place_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server("other.sock", family=socket.AF_UNIX), contextlib.closing(WorkerCall()) as call:
        (tmp_path / "worker.sock").symlink_to("other.sock")
        with pytest.raises(OSError):
            call.send("worker.sock", "GET", "/status")


def test_a_log_is_followed_in_whole_lines_across_rotation(tmp_path):
    log = Log(tmp_path / "m.log")
    lines = log.follow()
    assert next(lines) == ""
    log.append("one\ncafé".encode()[:-1])
    assert next(lines) == "one\n"
    long = "x" * MAX_FILE_BYTES
    log.append("é\n".encode()[1:] + f"{long}\n".encode())
    log.append(b"after\n")
    assert next(lines) + next(lines) == f"café\n{long}\nafter\n"


def test_a_frozen_worker_keeps_the_cores_from_no_other(rig):
    """The test's own lock stands for the turn that the worker was frozen in."""
    rig.start("good", frozen=0.05).reaches("ready")
    (pid,) = rig.alive()
    with (
        contextlib.closing(CoreLocks(rig.home.cores_file, 999)) as other,
        ThreadPoolExecutor() as pool,
        contextlib.closing(CoreLocks(rig.home.cores_file, 999)) as frozen,
    ):
        frozen.take()
        step = pool.submit(other.take)
        wait_for(lambda: other.is_waiting or step.done())
        os.kill(pid, signal.SIGSTOP)
        step.result(60)
        os.kill(pid, signal.SIGCONT)
        wait_for(lambda: not other._is_suspended())
    assert rig.alive() == [pid]


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_worker_whose_socket_is_deleted_is_replaced_after_its_requests(rig, whole_folder):
    run = rig.start("good")
    with rig.supervisor.request("good") as request:
        address = wait_for(lambda: rig.supervisor.route(request))
        shutil.rmtree(rig.home.sockets) if whole_folder else Path(address).unlink()
        run.reaches("stopping")
        assert rig.alive() and "its socket was deleted" in run.log.read()
    run.is_ready_with_worker(2)
    assert run.tell()


def test_a_deleted_cores_file_returns_as_the_one_that_running_workers_have_open(rig):
    with rig.home.cores_file.open("rb") as held:
        rig.home.cores_file.unlink()
        rig.start("good").reaches("ready")
        assert os.path.samestat(os.fstat(held.fileno()), rig.home.cores_file.stat())


def test_a_deleted_socket_is_not_taken_for_a_frozen_worker(rig, monkeypatch):
    monkeypatch.setattr("appliance.workers.call.STATUS_SECONDS", 60)
    run = rig.start("good", step=0, frozen=0)
    with rig.supervisor.request("good") as request, contextlib.closing(CoreLocks(rig.home.cores_file, 1)) as other:
        Path(wait_for(lambda: rig.supervisor.route(request))).unlink()
        run.reaches("stopping")
        ask_status, asked = watch.ask_status, []
        monkeypatch.setattr(watch, "ask_status", lambda address: asked.append(address) or ask_status(address))
        wait_for(lambda: len(asked) > 2)
        assert len(run.workers()) == 1 and rig.alive() and not other._is_suspended()
        assert "did not answer" not in run.log.read()
