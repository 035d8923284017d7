"""Workers that outlive their daemon, and may be older than the next one."""

import contextlib

import pytest

from appliance.errors import Conflict
from appliance.workers.call import WorkerCall
from appliance.workers.queries import ask_status
from appliance.workers.runtime import Survivor, order_of
from tests.support.daemon import wait_for
from tests.support.serving import planned


def left_running(rig, run, monkeypatch):
    model, plan = rig.store.model(run.name), planned(rig.path)[2]
    worker = rig.runtime.start(model, plan, run.log)
    wait_for(lambda: ask_status(worker.socket))
    monkeypatch.setattr(rig.runtime, "survivors", lambda: [Survivor(worker, order_of(model), plan, was_called=True)])
    return worker


def seat(rig, name, *, is_admins):
    with rig.supervisor.visit(name, is_admins=is_admins) as visit:
        return wait_for(lambda: rig.supervisor.seat(visit))


def test_a_worker_with_one_cache_for_all_serves_the_admin_and_is_replaced_for_another_key(rig, monkeypatch):
    run = rig.add("good")
    with contextlib.closing(WorkerCall()) as call:
        call.send(left_running(rig, run, monkeypatch).socket, "POST", "/v1/x", b'{"then": "old"}')
        call.response().close()
    rig.supervise()
    assert seat(rig, "good", is_admins=True) and len(run.workers()) == 1
    assert ask_status(seat(rig, "good", is_admins=False)).has_tenants
    assert len(run.workers()) == 2 and "too old to keep keys' prompts apart" in run.log.read()


def test_an_old_image_is_refused_to_a_key_since_another_worker_would_be_no_better(rig):
    run = rig.start("old")
    with pytest.raises(Conflict, match="build its image"):
        seat(rig, "old", is_admins=False)
    assert len(run.workers()) == 1


def test_a_worker_that_a_request_loaded_is_not_adopted_once_its_owner_has_stopped_it(rig, monkeypatch):
    left_running(rig, run := rig.add("good"), monkeypatch)
    rig.store.set_stopped("good", is_held=True)
    rig.supervise()
    assert run.status.state == "stopped" and not rig.alive()
