"""Docker goes away and comes back. The engine is the test's own, since others share the usual one."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import children_of, is_running, wait_for
from tests.support.docker import running_engine
from tests.support.workers import Rig

pytestmark = pytest.mark.slow


class Docker:
    """With `live_restore`, its containers run on while it is away."""

    def __init__(self, folder):
        self._folder, self._running = folder, contextlib.ExitStack()
        self._dockerd = shutil.which("dockerd")

    def start(self, live_restore=False):
        with pytest.MonkeyPatch.context() as patch:
            wrapper = self._folder / "dockerd"
            wrapper.write_text(f'#!/bin/sh\nexec {self._dockerd} --live-restore={str(live_restore).lower()} "$@"\n')
            wrapper.chmod(0o755)
            patch.setenv("PATH", f"{self._folder}:{os.environ['PATH']}")
            self.engine = self._running.enter_context(running_engine(self._folder))

    def stop(self):
        self._running.close()

    def kill(self):
        pid = int((self._folder / "dockerd.pid").read_text())
        helpers = [Path(f"/proc/{child}") for child in children_of(pid)]
        os.kill(pid, signal.SIGKILL)
        self.stop()
        wait_for(lambda: not any(map(Path.exists, helpers)))  # the next engine would wait for a dying containerd

    def pid(self, run):
        (container,) = self.engine.docker("ps", "--quiet", "--filter", f"label=moebox.model={run.name}").split()
        return int(self.engine.docker("inspect", "--format", "{{.State.Pid}}", container))


@pytest.fixture(scope="module")
def docker(docker_engine, fake_image):
    with tempfile.TemporaryDirectory() as folder:
        docker, archive = Docker(Path(folder)), Path(folder, "image.tar")
        docker_engine.docker("save", "--output", archive, fake_image)
        docker.start()
        try:
            docker.engine.docker("load", "--input", archive)
            yield docker
        finally:
            docker.stop()
            subprocess.run(["umount", Path(folder, "data")], capture_output=True)  # an engine that was killed leaves it


@pytest.fixture
def rig(docker, fake_image, home, store, gguf_file, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker.engine.url)
    monkeypatch.setenv("MOEBOX_IMAGE", fake_image)
    with Rig(home, store, gguf_file, "docker") as rig:
        try:
            yield rig
        finally:
            if not docker.engine.answers():
                docker.start()


def is_waiting(run):
    failure = run.status.failure
    return failure and failure.cause == "Docker does not answer" and "keeps trying" in failure.remedy


def test_models_that_are_ready_or_loading_end_with_docker_and_return_with_it(rig, docker):
    ready, loading, unwanted = runs = [rig.add(name) for name in ("good", "hangs", "unwanted")]
    rig.supervise(back_off=(0,), outage=0.2)
    for count in (1, 2):  # more often than a crash is forgiven
        ready.is_ready_with_worker(count)
        wait_for(lambda count=count: len(loading.workers()) == count and loading.status.progress.done_bytes)
        docker.stop()
        wait_for(lambda runs=runs: all(map(is_waiting, runs)))
        unwanted.stop()
        unwanted.reaches("stopped")
        runs = runs[:2]
        docker.start()
    ready.is_ready_with_worker(3)
    wait_for(lambda: len(loading.workers()) == 3 and len(rig.alive()) == len(list(rig.home.containers.iterdir())) == 2)
    assert ready.tell() and ready.log.read().count("waiting: Docker does not answer") == 2


def test_workers_that_outlive_docker_serve_on_and_can_be_stopped(rig, docker):
    docker.stop(), docker.start(live_restore=True)
    ready, loading, stopped, crashing = (rig.add(name) for name in ("good", "hangs", "unwanted", "other"))
    rig.supervise(outage=0.2)
    for run in (ready, stopped, crashing):
        run.reaches("ready")
    wait_for(lambda: loading.status.progress.done_bytes)
    pid = docker.pid(stopped)
    docker.stop()

    ready.tell("say", text="meanwhile")
    stopped.stop()
    stopped.reaches("stopped")
    wait_for(lambda: not is_running(pid))
    assert "its container is removed later" in stopped.log.read()
    crashing.tell("die")
    wait_for(lambda: is_waiting(crashing))
    assert (ready.status.state, loading.status.state) == ("ready", "loading")

    docker.start(live_restore=True)
    crashing.is_ready_with_worker(2)
    wait_for(lambda: len(rig.alive()) == 3 and "meanwhile\n" in ready.log.read())
    assert (len(ready.workers()), len(loading.workers()), len(re.findall("meanwhile", ready.log.read()))) == (1, 1, 1)


@pytest.mark.full
def test_docker_that_is_killed_while_a_worker_stops_and_another_starts(rig, docker, monkeypatch):
    docker.stop(), docker.start()
    stopping = rig.start("stubborn", stop=600, outage=0.2)
    stopping.reaches("ready")
    pid = docker.pid(stopping)
    stopping.stop()
    create = rig.runtime._api.create_container_from_config

    def lose_the_answer(*arguments):
        monkeypatch.setattr(rig.runtime._api, "create_container_from_config", create)
        create(*arguments)
        docker.kill()
        raise ConnectionResetError

    monkeypatch.setattr(rig.runtime._api, "create_container_from_config", lose_the_answer)
    starting = rig.add("good")
    rig.supervisor.reconcile()
    wait_for(lambda: is_waiting(starting))
    stopping.reaches("stopped")
    docker.start()
    starting.is_ready_with_worker(1)
    wait_for(lambda: len(rig.alive()) == 1 and not is_running(pid))
