"""What the daemon tells a worker, and what the worker reports back."""

from pathlib import Path
from typing import Literal

from engine.planner.plan import Frozen, Plan
from engine.settings import Settings
from engine.units import MIB

MAX_BODY_BYTES = 16 * MIB  # of one inference request
DRAIN_SECONDS = 10  # how long running requests may go on after SIGTERM


class WorkerSpec(Frozen):
    name: str
    model: Path
    socket: Path
    plan: Plan
    settings: Settings


class WorkerStatus(Frozen):
    state: Literal["loading", "ready", "failed"]
    loaded_bytes: int = 0
    total_bytes: int = 0
    cause: str | None = None
    remedy: str | None = None
    degraded: tuple[str, ...] = ()
    version: str
