"""How each card did in its last benchmark on this machine. Until it has had one, plans call its figures estimates."""

import contextlib
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from appliance.home import Home, read_line, write_line
from engine.errors import MoeboxError
from engine.planner.machine import Machine, Rate
from engine.planner.plan import Plan

RATIOS_BY_UUID = TypeAdapter(dict[str, Rate])


def record_benchmark(plan: Plan, decode_tps: float, home: Home) -> None:
    """`decode_tps` is for one request with a short context, as the plan's is."""
    if plan.gpus and plan.decode_tps:
        ratios = _recorded(home) | {gpu.uuid: round(decode_tps / plan.decode_tps, 3) for gpu in plan.gpus}
        with contextlib.suppress(MoeboxError):  # on a full disk the figures stay estimates
            write_line(home.card_speeds_file, RATIOS_BY_UUID.dump_json(ratios).decode())


def with_benchmarks(machine: Machine, home: Home) -> Machine:
    ratios = _recorded(home) if machine.gpus else {}
    gpus = (replace(gpu, benchmark_ratio=ratios.get(gpu.uuid, gpu.benchmark_ratio)) for gpu in machine.gpus)
    return replace(machine, gpus=tuple(gpus))


def _recorded(home: Home) -> dict[str, float]:
    with contextlib.suppress(MoeboxError, ValidationError):
        return RATIOS_BY_UUID.validate_json(read_line(home.card_speeds_file) or "{}")
    return {}
