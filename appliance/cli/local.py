"""For commands that run a model by themselves, with no daemon."""

import contextlib
import sys
from pathlib import Path

from appliance.errors import NotFound
from appliance.home import Home
from appliance.library.names import find_model
from appliance.planning import plan_file
from appliance.store import Store
from engine.errors import MoeboxError
from engine.graph.graph import Graph
from engine.modelfile.model import ModelFile
from engine.planner.plan import Plan
from engine.settings import Settings


def resolve_model(argument: str) -> Path:
    """A file, a folder, or a name in the library."""
    with contextlib.suppress(OSError):
        if argument and Path(argument).exists():
            return Path(argument)
    store_file = Home.from_environment().store_file
    if store_file.exists():
        with contextlib.closing(Store(store_file)) as store, contextlib.suppress(NotFound):
            return find_model(store.models(), argument).path
    raise MoeboxError(
        f"{argument!r:.300} is neither a file nor a model in the library",
        "give the path of a .gguf file, or a name that `moebox ls` lists",
    )


def plan_here(path: Path, settings: Settings, *, outputs: int = 0) -> tuple[ModelFile, Graph, Plan]:
    """Plans a model for this machine, and prints the plan's warnings. One that does not fit is an error."""
    model, graph, plan = plan_file(path, settings, outputs=outputs)
    for warning in plan.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    plan.require_fit()
    return model, graph, plan
