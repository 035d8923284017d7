"""A supervisor whose workers are fakes, under either runtime."""

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
from pathlib import Path

from appliance.store import StoredModel
from appliance.workers.call import BROKEN, WorkerCall
from appliance.workers.docker.runtime import DockerRuntime
from appliance.workers.logs import Log
from appliance.workers.process import ProcessRuntime
from appliance.workers.runtime import stop_survivors
from appliance.workers.supervisor import Supervisor
from appliance.workers.timeouts import Timeouts
from engine.planner.machine import Limits
from tests.support import fake_worker
from tests.support.daemon import is_running, wait_for
from tests.support.shapes import QWEN3, described, shape_file

BRISK = Timeouts(report=0.02, shutdown=0.2, back_off=(0, 0), outage=0.05)
FAKE_IMAGE = "moebox-test-worker:fake"
RECIPE = """
FROM {system}
COPY worker.py /fake/engine/worker.py
RUN ln -s python3 /usr/bin/python
ENV PYTHONPATH=/fake
HEALTHCHECK CMD ["false"]
LABEL moebox.flavour=cpu
"""


def build_image(engine, recipe, *options):
    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text(recipe)
        shutil.copyfile(fake_worker.__file__, Path(context, "worker.py"))
        Path(context, "worker.py").chmod(0o644)
        return engine.docker("build", "--quiet", "--network", "none", *options, context)


def build_fake_image(engine, base_image):
    """On the first stage of Moebox's own image, with the fake where the worker would be."""
    stage = ("--target", "system", "--build-arg", f"BASE_IMAGE={base_image}")
    system = engine.docker("build", "--quiet", "--network", "host", *stage, Path(__file__).parents[2])
    build_image(engine, RECIPE.format(system=system), "--tag", FAKE_IMAGE)
    return FAKE_IMAGE


class Rig:
    """One install. Leaving its block stops its workers, and checks that nothing of them is left."""

    def __init__(self, home, store, path, runtime_name):
        self.home, self.store, self.path = home, store, path
        is_docker = runtime_name == "docker"
        self.runtime = DockerRuntime(home) if is_docker else ProcessRuntime(home.sockets, fake_worker.__name__)
        self.supervisor = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.supervisor:
            self.supervisor.close()
        if self.runtime.name == "docker":
            stop_survivors(self.runtime, 0)
        assert not self.alive()
        assert not [*self.home.sockets.iterdir(), *self.home.containers.iterdir()]

    def add(self, name, path=None, **fields):
        path = path or self.path
        self.store.add_model(StoredModel(name, str(path), path, 1, "granitemoe", should_run=True, **fields))
        return Run(self, name)

    def supervise(self, earlier=None, **timeouts):
        timeouts = dataclasses.replace(BRISK, **timeouts)
        self.supervisor = Supervisor(self.home, self.store, self.runtime, timeouts, earlier)

    def start(self, name, path=None, **timeouts):
        run = self.add(name, path)
        self.supervise(**timeouts)
        return run

    def alive(self):
        """The pids or the containers of the workers that there are."""
        if self.runtime.name == "docker":
            return [container["Id"] for container in self.runtime.containers()]
        logs = "".join(file.read_text() for file in self.home.path.glob("logs/*"))
        return [pid for pid in map(int, re.findall(r"^pid (\d+)", logs, re.MULTILINE)) if is_running(pid)]


class Run:
    def __init__(self, rig, name):
        self.rig, self.name, self.log = rig, name, Log(rig.home.log_file(name))

    @property
    def status(self):
        return self.rig.supervisor.status(self.name)

    def reaches(self, state):
        def is_there():
            status = self.status
            assert status.state == state or status.state != "failed" or "keeps trying" in status.failure.remedy, status
            return status.state == state and status

        return wait_for(is_there)

    def workers(self):
        """All that it has had."""
        return re.findall(r" worker (\w{8})$", self.log.read(), re.MULTILINE)

    def is_ready_with_worker(self, count):
        wait_for(lambda: len(self.workers()) == count)
        return self.reaches("ready")

    def tell(self, then=None, **body):
        """Has the worker do something. Returns its reply, if it lives to give one."""
        self.reaches("ready")
        with contextlib.closing(WorkerCall(1 if then == "freeze" else 60)) as call, contextlib.suppress(*BROKEN):
            call.send(
                self.rig.supervisor.socket(self.name), "POST", "/v1/x", json.dumps(body | {"then": then}).encode()
            )
            return json.load(call.response())
        return None

    def stop(self):
        self.rig.store.set_should_run(self.name, False)
        self.rig.supervisor.reconcile()


def with_ram(gib, machine=None):
    machine = machine or described("container-no-gpu")
    node = dataclasses.replace(machine.nodes[0], available_mib=int(gib * 1024))
    return dataclasses.replace(machine, limits=Limits(), nodes=(node,), gpus=())


def two_gib_file(letter):
    """A sparse one, and another for each letter."""
    return shape_file(QWEN3, layers=5, vocab=1024 + ord(letter))
