"""Plans a model for this machine as it is now, with what this version of the engine can do."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from appliance.hardware.detect import detect_machine
from appliance.hardware.probe import measured, recalled
from appliance.hardware.profiles import choose_profile
from appliance.home import Home
from appliance.promises import Promise, Promises
from engine.families import build_graph
from engine.graph.graph import Graph
from engine.modelfile.model import ModelFile, open_model
from engine.planner.abilities import THIS_VERSION
from engine.planner.machine import Machine
from engine.planner.plan import Plan
from engine.planner.planner import plan_model
from engine.settings import Settings


@dataclass(frozen=True)
class Reserved:
    model: ModelFile
    graph: Graph
    plan: Plan
    promise: Promise | None  # None if the plan does not fit, or the data folder cannot be written


def preview(
    home: Home, model: ModelFile, settings: Settings, name: str | None, quants: Mapping[str, int] | None = None
) -> Plan:
    """The plan that a model would get now. `name` is its name in the library. The first call probes the machine."""
    graph, detected = build_graph(model), detect_machine()
    probed = measured(detected, home)
    # Why the probe could not run changes by the second, and the plan already says that its speeds are guesses.
    machine = detected if probed.nodes == detected.nodes else probed
    return _plan(home, machine, model, graph, settings, name, quants=quants)


@contextlib.contextmanager
def reserve(home: Home, path: Path, settings: Settings, name: str | None, *, outputs: int = 0) -> Iterator[Reserved]:
    """Plans a model that is about to load, and keeps other plans off its memory until the block ends."""
    model = open_model(path)
    graph, promises, promise = build_graph(model), Promises(home.promises), None
    with promises.turn():
        plan = _plan(home, recalled(detect_machine(), home), model, graph, settings, name, outputs=outputs)
        with contextlib.suppress(OSError):
            promise = promises.make(name, model.paths[0], plan) if plan.fits else None
    try:
        yield Reserved(model, graph, plan, promise)
    finally:
        if promise:
            promise.release()


def vram_was_taken(plan: Plan) -> bool:
    """Whether a card now has less free than the plan uses. Ask when the plan's own worker is gone."""
    free = {gpu.uuid: gpu.free_mib for gpu in detect_machine().gpus}
    return any((mib := free.get(gpu.uuid)) is not None and mib < gpu.used_mib for gpu in plan.gpus)


def _plan(
    home: Home,
    machine: Machine,
    model: ModelFile,
    graph: Graph,
    settings: Settings,
    name: str | None,
    *,
    quants: Mapping[str, int] | None = None,
    outputs: int = 0,
) -> Plan:
    promised = Promises(home.promises).against(name, model.paths[0])
    profile = choose_profile(machine, home)
    return plan_model(
        graph, machine, profile, settings, abilities=THIS_VERSION, promised=promised, quants=quants, outputs=outputs
    )
