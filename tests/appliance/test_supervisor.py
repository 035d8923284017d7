import contextlib
import dataclasses
import os
import re
import signal

import pytest

from appliance import planning
from appliance.services import Services
from appliance.store import StoredModel
from appliance.workers.keeper import Patience
from appliance.workers.logs import MAX_FILE_BYTES, MAX_LINE_BYTES, Log
from appliance.workers.process import ProcessRuntime
from appliance.workers.supervisor import Supervisor
from engine.errors import MoeboxError
from engine.planner.machine import Limits
from engine.settings import Settings
from tests.support import fake_worker
from tests.support.daemon import is_running, wait_for

BRISK = Patience(stop=0.2, shutdown=0.2, back_off=(0, 0))


class Run:
    def __init__(self, supervisor, name, log):
        self.supervisor, self.name, self.log = supervisor, name, log

    def reaches(self, state):
        return wait_for(lambda: (status := self.supervisor.status(self.name)).state == state and status)

    def pids(self):
        return [int(pid) for pid in re.findall(r"^pid (\d+)", self.log.read(), re.MULTILINE)]


@pytest.fixture
def start(home, store, gguf_file, monkeypatch):
    monkeypatch.setenv(*next(iter(fake_worker.IMPORT_PATH.items())))
    with contextlib.ExitStack() as stack:

        def run(name, path=gguf_file, **patience):
            store.add_model(StoredModel(name, str(path), path, 1, "granitemoe", should_run=True))
            runtime = ProcessRuntime(home.sockets, fake_worker.__name__)
            supervisor = Supervisor(home, store, runtime, dataclasses.replace(BRISK, **patience))
            stack.callback(supervisor.close)
            return Run(supervisor, name, Log(home.log_file(name)))

        yield run
    assert not list(home.sockets.iterdir())


@pytest.mark.parametrize("name", ["good", "stubborn"])
def test_a_worker_stops_by_sigterm_or_else_sigkill(start, store, name):
    run = start(name)
    assert run.reaches("ready").plan.fits
    store.set_should_run(name, False)
    run.supervisor.reconcile()
    assert run.supervisor.socket(name) is None
    run.reaches("stopped")
    assert [is_running(pid) for pid in run.pids()] == [False]


def test_a_slow_load_is_never_timed_out(start):
    run = start("slow", stall=3)  # the whole load takes longer than this
    progress = wait_for(lambda: (now := run.supervisor.status("slow").progress).done_bytes and now)
    assert progress.total_bytes == fake_worker.SLOW_STEPS
    run.reaches("ready")


@pytest.mark.parametrize("name", ["hangs", "mute"])
def test_a_load_that_stands_still_fails(start, name):
    run = start(name, stall=0.5)
    assert "stood still" in run.reaches("failed").failure.cause
    assert not any(map(is_running, run.pids()))


def test_crashes_are_retried_and_the_first_is_reported(start):
    run = start("crashes")
    failure = run.reaches("failed").failure
    assert len(run.pids()) == 3
    assert failure.cause == f"the worker exited with status 1 (error of {run.pids()[0]})"
    run.supervisor.reconcile()
    assert run.supervisor.status("crashes").state == "failed"
    run.supervisor.reconcile(retry="crashes")
    run.reaches("failed")
    assert len(run.pids()) == 6


def test_a_workers_own_refusal_is_not_retried(start):
    run = start("refuses")
    assert run.reaches("failed").failure.model_dump() == {"cause": "the weights are wrong", "remedy": "mend them"}
    assert [is_running(pid) for pid in run.pids()] == [False]


def test_a_missing_file_fails_with_no_worker(start, tmp_path):
    run = start("good", tmp_path / "gone.gguf")
    assert "gone.gguf" in run.reaches("failed").failure.cause
    assert not run.pids()


def test_what_does_not_fit_is_refused_and_not_remembered(home, store, gguf_file, monkeypatch):
    small = dataclasses.replace(planning.detect_machine(), limits=Limits(memory_mib=16))
    monkeypatch.setattr(planning, "detect_machine", lambda: small)
    model = StoredModel("m", str(gguf_file), gguf_file, 1, "granitemoe")
    store.add_model(model)
    with contextlib.closing(Services(home, store, ProcessRuntime(home.sockets))) as services:
        for ask in (lambda: services.start("m"), lambda: services.set_settings("m", Settings(context=64))):
            with pytest.raises(MoeboxError, match=r"needs .* MiB of memory and 16\.0 MiB is available"):
                ask()
        assert store.models() == [model] and services.model("m").state == "stopped"


def test_crashes_far_apart_are_forgiven(start):
    run = start("good", back_off=(0,), recovery=0)
    for count in (1, 2, 3):
        wait_for(lambda count=count: len(run.pids()) == count)
        run.reaches("ready")
        os.kill(run.pids()[-1], signal.SIGKILL)
    wait_for(lambda: len(run.pids()) == 4)
    assert "was killed" in run.log.read()


def test_new_settings_restart_the_worker(start, store):
    run = start("good")
    run.reaches("ready")
    store.set_settings("good", Settings(context=96))
    run.supervisor.reconcile()
    assert run.reaches("ready").plan.context == 96
    assert [is_running(pid) for pid in run.pids()] == [False, True]


def test_a_flooded_log_is_bounded_and_keeps_its_end(start):
    run = start("floods")
    run.reaches("ready")
    wait_for(lambda: "the flood is over" in run.log.read())
    assert len(run.log.read()) <= 2 * (MAX_FILE_BYTES + MAX_LINE_BYTES)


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
