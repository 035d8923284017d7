"""Tells a model that is slow from one that stands still."""

from appliance.workers.timeouts import Timeouts
from engine.planner.plan import Plan
from engine.server.spec import PlanSummary, WorkerStatus

# A step deep in a long context, on a machine that has other work, takes many times what the plan predicts.
SLOWEST_STEP = 30


def has_moved(report: WorkerStatus, last: WorkerStatus | None) -> bool:
    """One that has nothing to do, or must wait its turn, counts as moving."""
    return not last or _pulse(report) != _pulse(last) or _is_idle(report) or report.awaits_cores


def longest_step(plan: Plan | PlanSummary, timeouts: Timeouts) -> float:
    return timeouts.step + SLOWEST_STEP * plan.chunk_size / plan.prefill_tps


def _pulse(report: WorkerStatus) -> object:
    return report.state, report.loaded_bytes, report.load_steps, report.activity and report.activity.steps


def _is_idle(report: WorkerStatus) -> bool:
    return report.state == "ready" and not (report.activity and report.activity.running + report.activity.waiting)
