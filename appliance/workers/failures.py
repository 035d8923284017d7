"""Tells apart the ways in which a worker ends, and says which of them are worth another try."""

import signal

from appliance.children import describe_exit
from appliance.store import StoredModel
from appliance.workers.docker.confinement import MODEL_FOLDER
from appliance.workers.runtime import Exit
from engine.errors import MoeboxError
from engine.planner.plan import Plan
from engine.server.spec import PlanSummary, WorkerStatus
from engine.units import MIB, format_bytes


class Crash(MoeboxError):
    """An end that another try may not meet."""


class MemoryShortage(MoeboxError):
    """The model does not fit in the memory that is free now."""


class VramShortage(MoeboxError):
    """The worker found less VRAM than its plan counts on."""


class Failures:
    def __init__(self, model: StoredModel, plan: Plan | PlanSummary) -> None:
        self.model, self.plan = model, plan
        self._see_log = f"see `moebox logs {model.name}`"

    def of_exit(self, exit: Exit, last_line: str, *, kernel_killed: bool) -> MoeboxError:
        """`kernel_killed`: the kernel has killed some process for want of memory since the worker last answered."""
        needed = self.plan.host_mib * MIB
        planned = f"its plan needs {format_bytes(needed)}"
        is_out_of_memory = exit.status == -signal.SIGKILL and (exit.met_limit or kernel_killed)
        if is_out_of_memory and exit.limit_bytes and (exit.met_limit or exit.limit_bytes < needed):
            return MoeboxError(
                f"the worker ran out of memory at its limit of {format_bytes(exit.limit_bytes)}; {planned}",
                "start it again; if this recurs, raise --ram-limit, or lower --cache-tokens or --max-batch",
            )
        if is_out_of_memory:
            return Crash(
                f"the worker ran out of memory, and the kernel killed it; {planned}",
                "stop other programs or models, or lower --ram-limit or --cache-tokens",
            )
        if exit.status == -signal.SIGILL:
            slower = "" if self.plan.isa == "portable" else "choose slower kernels, such as --isa portable, and "
            return MoeboxError(
                f"the worker met an illegal instruction, one that this CPU lacks, with the {self.plan.isa} kernels",
                f"{slower}report it with the output of `moebox doctor`",
            )
        # After a signal, the last line has nothing to do with the end.
        said = f" ({last_line:.300})" if last_line and exit.status > 0 else ""
        return Crash(f"the worker {describe_exit(exit.status)}{said}", self._see_log)

    def of_failure(self, report: WorkerStatus, *, was_ready: bool) -> MoeboxError:
        cause, remedy = report.cause or "the worker cannot load the model", report.remedy or self._see_log
        if report.fault == "vram_taken" and not was_ready:
            return VramShortage(cause, remedy)
        if report.fault == "file":
            return Crash(self._outside(cause), remedy)
        if report.fault:
            return Crash(f"the worker met a CUDA error: {cause}", remedy)
        return (Crash if was_ready else MoeboxError)(cause, remedy)

    def of_stalled_load(self, seconds: float, loaded_bytes: int) -> MoeboxError:
        return MoeboxError(
            f"loading stood still for {seconds:g} s, at {format_bytes(loaded_bytes)}",
            f"check the disk that holds {self.model.path}, and {self._see_log}",
        )

    def of_stalled_step(self, seconds: float) -> MoeboxError:
        return Crash(
            f"a step of the model did not end in {seconds:.0f} s",
            f"check that the machine is not swapping, and that `dmesg` shows no GPU or disk errors; {self._see_log}",
        )

    def of_silence(self, seconds: float) -> MoeboxError:
        return Crash(f"the worker did not answer for {seconds:g} s", f"check that nothing paused it; {self._see_log}")

    def _outside(self, cause: str) -> str:
        """A worker in a container knows its file by another path."""
        inside = f"{MODEL_FOLDER}/"
        return f"{self.model.path.parent}/{cause.removeprefix(inside)}" if cause.startswith(inside) else cause
