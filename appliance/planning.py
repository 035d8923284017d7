"""Plans a model for the machine as it is now."""

from pathlib import Path

from appliance.hardware.detect import detect_machine
from appliance.hardware.profiles import choose_profile
from engine.families import build_graph
from engine.graph.graph import Graph
from engine.modelfile.model import ModelFile, open_model
from engine.planner.plan import Plan
from engine.planner.planner import plan_model
from engine.settings import Settings


def plan_file(path: Path, settings: Settings, *, outputs: int = 0) -> tuple[ModelFile, Graph, Plan]:
    model = open_model(path)
    graph = build_graph(model)
    machine = detect_machine()
    return model, graph, plan_model(graph, machine, choose_profile(machine), settings, outputs=outputs)
