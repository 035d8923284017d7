"""Workers that outlive their daemon, and may be older than the next one."""

import contextlib
import json
from dataclasses import replace

import pytest

from appliance.errors import Conflict
from appliance.planning.reservations import Footprint, ReservationFolder
from appliance.workers.call import WorkerCall, ask_status
from appliance.workers.docker.container import Folder
from appliance.workers.docker.runtime import _read_plan
from appliance.workers.runtime import Survivor, config_digest
from tests.support.daemon import wait_for
from tests.support.serving import planned


def left_running(rig, run, monkeypatch):
    model, plan = rig.store.model(run.name), planned(rig.path)[2]
    worker = rig.runtime.start(model, plan, run.log)
    wait_for(lambda: ask_status(worker.socket))
    monkeypatch.setattr(
        rig.runtime, "survivors", lambda: [Survivor(worker, config_digest(model), plan, was_requested=True)]
    )
    return worker


def route(rig, name, *, is_admins):
    with rig.supervisor.request(name, is_admins=is_admins) as request:
        return wait_for(lambda: rig.supervisor.route(request))


def test_a_worker_with_one_cache_for_all_serves_the_admin_and_is_replaced_for_another_key(rig, monkeypatch):
    run = rig.add("good")
    with contextlib.closing(WorkerCall()) as call:
        call.send(left_running(rig, run, monkeypatch).socket, "POST", "/v1/x", b'{"then": "old"}')
        call.response().close()
    rig.supervise()
    assert route(rig, "good", is_admins=True) and len(run.workers()) == 1
    assert ask_status(route(rig, "good", is_admins=False)).has_tenants
    assert len(run.workers()) == 2 and "too old to keep keys' prompts apart" in run.log.read()


def test_an_old_image_is_refused_to_a_key_since_another_worker_would_be_no_better(rig):
    run = rig.start("old")
    with pytest.raises(Conflict, match="build its image"):
        route(rig, "old", is_admins=False)
    assert len(run.workers()) == 1


def test_a_worker_that_a_request_loaded_is_not_adopted_once_its_owner_has_stopped_it(rig, monkeypatch):
    left_running(rig, run := rig.add("good"), monkeypatch)
    rig.store.set_stopped("good", is_held=True)
    rig.supervise()
    assert run.status.state == "stopped" and not rig.alive()


def test_a_worker_whose_plan_is_another_versions_serves_on_with_its_memory_counted(rig, monkeypatch):
    run = rig.add("good")
    worker, (survivor,) = left_running(rig, run, monkeypatch), rig.runtime.survivors()
    (folder := Folder(rig.home.path)).spec.write_text(json.dumps({"plan": survivor.plan.model_dump() | {"nodes": 1}}))
    monkeypatch.setattr(rig.runtime, "survivors", lambda: [replace(survivor, plan=_read_plan(folder))])
    rig.supervise()
    assert route(rig, "good", is_admins=False) == worker.socket
    assert (run.status.plan, run.status.outdated) == (None, True)
    ((footprint, _),) = ReservationFolder(rig.home.promises).read().entries
    assert footprint == Footprint.of("good", rig.path, survivor.plan)
    rig.supervisor.restart("good")
    assert run.is_ready_with_worker(2).plan
