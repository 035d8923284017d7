"""How long the supervisor waits for each thing, and how it tells a model that is slow from one that stands still."""

from dataclasses import dataclass

from engine.planner.plan import Plan
from engine.server.spec import DRAIN_SECONDS, PlanSummary, WorkerStatus

# A step deep in a long context, on a machine that has other work, takes many times what the plan predicts.
SLOWEST_STEP = 30


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    report: float = 1  # between reports from a worker that is ready
    stall: float = 180  # a load may take any time, so long as it moves
    step: float = 120  # for a report, and for a step beyond what its plan allows it
    frozen: float = 5  # with no report for this long, the other workers stop waiting for its turn on the cores to end
    greeting: float = 30  # for the first report of a worker that is adopted
    drain: float = DRAIN_SECONDS  # for the requests of a worker that is to stop
    stop: float = 15  # from SIGTERM, which follows its last request, to SIGKILL
    shutdown: float = 3  # the same, when the daemon itself is ending, and waits for no request
    back_off: tuple[float, ...] = (1, 2, 4)  # before each new try
    recovery: float = 600  # a worker that has served this long has its earlier crashes forgiven
    outage: float = 10  # between looks for a driver, a disk or Docker that is away
    stay: float = 60  # the longest that a busy model keeps another waiting, on account of its own load's length
    lull: float = 1  # with no request for this long, it is no longer busy
    stale: float = 300  # with none for this long, a model that a request loaded makes way for another's speed alone


def has_moved(report: WorkerStatus, last: WorkerStatus | None) -> bool:
    """One that has nothing to do, or must wait its turn, counts as moving."""
    return not last or _pulse(report) != _pulse(last) or _is_idle(report) or report.awaits_cores


def longest_step(plan: Plan | PlanSummary, timeouts: Timeouts) -> float:
    return timeouts.step + SLOWEST_STEP * plan.chunk_size / plan.prefill_tps


def _pulse(report: WorkerStatus) -> object:
    return report.state, report.loaded_bytes, report.load_steps, report.activity and report.activity.steps


def _is_idle(report: WorkerStatus) -> bool:
    return report.state == "ready" and not (report.activity and report.activity.running + report.activity.waiting)
