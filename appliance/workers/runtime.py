"""What the supervisor needs from whatever starts workers, and how it stops them gently."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from appliance.hardware.detect import Detect
from appliance.outage import Outage
from appliance.store import StoredModel
from appliance.workers.logs import Log
from engine.planner.plan import Plan
from engine.server.spec import PlanSummary

# glibc lets each thread keep up to 240 kB of freed blocks. Requests go round all of a worker's 70 or more threads, so
# it would grow for thousands of them. This can be set only before a process starts.
NO_THREAD_CACHES = "glibc.malloc.tcache_count=0"
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Exit:
    status: int  # negative for a signal
    limit_bytes: int = 0  # of its memory; 0 is none
    met_limit: bool = False  # the runtime saw it, or a helper of its, killed for want of memory


class Worker(Protocol):
    @property
    def socket(self) -> str:
        """The unix socket where it speaks HTTP."""

    def exit(self) -> Exit | None:
        """None while it runs. Once there is one, its log is complete. Raises an Outage if the runtime cannot tell."""

    def terminate(self) -> None:
        """Asks it to finish its requests and exit."""

    def remove(self) -> None:
        """Kills what is left of it, waits for that, and frees what it held."""

    def leave(self) -> bool:
        """Lets it run on for the next daemon to adopt, if it can outlive this one."""


@dataclass(frozen=True)
class Survivor:
    """A running worker of an earlier daemon's."""

    worker: Worker
    digest: str  # its `config_digest`
    plan: Plan | PlanSummary
    was_requested: bool  # a request started it


class Runtime(Protocol):
    name: str
    host: Detect | None  # None where the daemon's own limits bind its workers too

    def survivors(self) -> list[Survivor]:
        """Asked before any worker is started. Whatever else an earlier daemon left is removed."""

    def start(self, model: StoredModel, plan: Plan, log: Log) -> Worker: ...


def config_digest(model: StoredModel) -> str:
    """A digest of all that a worker is started from. It must not change with an upgrade, so unset settings are out."""
    settings = sorted(model.settings.model_dump(exclude_none=True).items())
    return hashlib.sha256(
        ascii((model.name, model.source, str(model.path), model.size_bytes, settings)).encode()
    ).hexdigest()


def drain(workers: Sequence[Worker], deadline: Callable[[], float]) -> None:
    """Asks them to finish their requests and exit, and waits for that until the deadline, which may draw nearer."""
    with contextlib.suppress(Outage):
        for worker in workers:
            worker.terminate()
        while not all(worker.exit() for worker in workers) and time.monotonic() < deadline():
            time.sleep(POLL_SECONDS)


def stop_survivors(runtime: Runtime, seconds: float) -> int:
    """For when no daemon is to adopt them. Returns how many there were."""
    workers, kill_at = [survivor.worker for survivor in runtime.survivors()], time.monotonic() + seconds
    drain(workers, lambda: kill_at)
    for worker in workers:
        worker.remove()
    return len(workers)
