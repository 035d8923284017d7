"""What the supervisor needs from whatever starts workers."""

from typing import Protocol

from appliance.store import StoredModel
from appliance.workers.logs import Log
from engine.planner.plan import Plan


class Worker(Protocol):
    @property
    def socket(self) -> str:
        """The unix socket where it speaks HTTP."""

    def exit_status(self) -> int | None:
        """None while it runs, and a negative number for a signal. Once there is one, its log is complete."""

    def terminate(self) -> None:
        """Asks it to finish its requests and exit."""

    def remove(self) -> None:
        """Kills what is left of it, waits for that, and frees what it held."""


class Runtime(Protocol):
    def start(self, model: StoredModel, plan: Plan, log: Log) -> Worker: ...
