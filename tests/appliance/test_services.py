import contextlib
import errno
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from appliance.services import Services
from appliance.services.activity import Sample, sample_between
from appliance.services.logs import LogFilter
from appliance.services.plans import memory_by_device
from appliance.store import StoredModel
from appliance.workers.logs import Log
from appliance.workers.process import ProcessRuntime
from appliance.workers.supervisor import Supervisor
from engine.errors import MoeboxError
from engine.planner.machine import Gpu
from engine.planner.plan import Allocation, GpuShare
from engine.server.spec import Activity
from engine.settings import Settings
from engine.units import MIB
from tests.support.daemon import wait_for


@pytest.fixture
def services(home, store, gguf_file):
    """With one model, as if it had come from a hub."""
    path = shutil.copy(gguf_file, home.model_file("tiny"))
    store.add_model(StoredModel("tiny", "org/tiny:Q8_0", path, 1, "granitemoe"))
    with contextlib.closing(Services(home, store, ProcessRuntime(home.sockets))) as services:
        yield services


def test_a_log_cannot_drive_a_terminal(services, home):
    Log(home.log_file("tiny")).append("\x1b]0;title\x07\tcafé\r\x9b2J\u202e\n".encode())
    shown = "\\x1b]0;title\\x07\tcafé\\r\\x9b2J\\u202e\n"
    assert services.logs.read("tiny") == next(services.logs.follow("tiny")) == shown


def test_a_model_whose_file_cannot_be_deleted_stays_listed(services, monkeypatch):
    def read_only(path, **_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    with monkeypatch.context() as patch, pytest.raises(MoeboxError, match=r"cannot delete .*tiny.*Read-only"):
        patch.setattr(Path, "unlink", read_only)
        services.models.remove("tiny")
    assert [model.name for model in services.models.all()] == ["tiny"]


def test_a_removed_model_leaves_no_compiled_kernels(services, home):
    (home.kernel_caches("tiny") / "any").mkdir(parents=True)
    services.models.remove("tiny")
    assert not home.kernel_caches("tiny").exists()


def test_a_pull_that_ends_while_the_removed_worker_stops_keeps_its_file(hub, services, gguf_file, monkeypatch):
    def pull_meanwhile(*_):
        job = services.library.pull("org/tiny")
        wait_for(lambda: services.jobs.get(job.id).state == "done")

    hub.repos["org/tiny"] = {"tiny-Q8_0.gguf": gguf_file.read_bytes()}
    monkeypatch.setattr(Supervisor, "wait_until_stopped", pull_meanwhile)
    services.models.remove("tiny")
    assert Path(services.models.get("tiny").path).read_bytes() == gguf_file.read_bytes()


LOG = [
    "2026-01-02 03:04:05 moebox: starting: threads 2\n",
    "2026-01-02 03:04:05 moebox: warning: a GPU is unused\n",
    "2026-01-02 03:04:06 INFO read a WARNING about the gpu\n",
    "2026-01-02 03:04:07 ERROR the engine crashed\n",
    "  File x, line 1\n",
    "2026-01-02 03:04:08 moebox: ready\n",
]


@pytest.mark.parametrize(
    ("wanted", "lines"),
    [
        (LogFilter(level="warning"), [1, 3, 4]),
        (LogFilter(level="error"), [3, 4]),
        (LogFilter(contains="Gpu"), [1, 2]),
        (LogFilter(contains=".*"), []),
        (LogFilter(level="warning", tail=2), [3, 4]),
        (LogFilter(tail=0), []),
    ],
)
def test_a_log_is_filtered_the_same_read_or_followed(services, home, wanted, lines):
    log = Log(home.log_file("tiny"))
    log.append("".join(LOG).encode())
    followed = services.logs.follow("tiny", wanted)
    assert services.logs.read("tiny", wanted) == next(followed) == "".join(LOG[index] for index in lines)
    untailed = services.logs.read("tiny", wanted.model_copy(update={"tail": None}))
    log.append("".join(LOG).encode())
    assert next(followed) == untailed


def test_the_daemon_keeps_a_log_of_its_own(services):
    logging.getLogger("appliance.x").warning("the disk is full")
    assert services.logs.read(None, LogFilter(level="warning")).endswith(" WARNING the disk is full\n")
    assert services.logs.read(None, LogFilter(level="error")) == ""


def test_a_sample_gives_rates_by_the_workers_clock_and_none_across_a_restart():
    before = Activity(seconds=10, generated_tokens=100, prefill_tokens=1000, expert_hits=50, expert_misses=50)
    counts = {"generated_tokens": 160, "prefill_tokens": 1600, "expert_hits": 80, "expert_misses": 60}
    after = Activity(seconds=13, running=2, waiting=1, cache_used_tokens=256, **counts)
    assert sample_between(before, after, 1024, 99) == Sample(99, 20, 200, 2, 1, 0.25, 0.75)
    assert sample_between(after, after, 1024, 99) is sample_between(after, Activity(seconds=20), 1024, 99) is None
    assert sample_between(Activity(seconds=1), Activity(seconds=3), 1024, 99).expert_hit_rate is None


def test_a_plan_follows_its_file_when_that_changes_or_goes(services, home):
    file = home.model_file("tiny")
    assert services.plans.current("tiny").fits
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(MoeboxError, match="cut short"):
        services.plans.current("tiny")
    file.unlink()
    with pytest.raises(MoeboxError, match="No such file"):
        services.plans.current("tiny")


def test_a_cards_bar_does_not_count_the_models_own_worker_as_another_program(services):
    card = Gpu("RTX", "GPU-1", memory_mib=24_000, free_mib=4000)
    machine = replace(services.machine.describe().machine, gpus=(card,))
    share = GpuShare(device="cuda:0", uuid="GPU-1", name="RTX", used_mib=17_000, budget_mib=20_000, expert_mib=0)
    allocations = (Allocation(device="cuda:0", purpose="weights", bytes=17_000 * MIB),)
    plan = services.plans.current("tiny").model_copy(update={"gpus": (share,), "allocations": allocations})
    stopped, running = (memory_by_device(plan, Settings(), machine, own)[1] for own in (None, plan))
    assert (stopped.others_bytes, running.others_bytes) == (20_000 * MIB, 3000 * MIB)
    assert (running.total_bytes, running.used) == (24_000 * MIB, {"weights": 17_000 * MIB})
