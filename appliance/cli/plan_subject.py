"""Plans whatever `moebox plan` names: a file, a model in the library, or one on a hub."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from appliance.cli.local import find_stored, resolve_model
from appliance.hardware.machine_file import read_machine
from appliance.hardware.profiles import choose_profile
from appliance.home import Home
from appliance.library.refs import AUTO, absolute_ref, parse_ref
from appliance.planning.snapshot import preview
from engine.families import build_graph
from engine.modelfile.model import ModelFile, open_model
from engine.planner.machine import Machine
from engine.planner.plan import Plan
from engine.planner.planner import plan_model
from engine.settings import Settings
from engine.text.tokenizer import check_tokenizer


@dataclass(frozen=True)
class Subject:
    model: ModelFile
    settings: Settings
    name: str | None = None  # in the library
    quants: Mapping[str, int] | None = None  # that its repo has


def make_plan(model: str, settings: Settings, hardware: Path | None) -> Plan:
    machine = read_machine(hardware) if hardware else None
    subject = _find(model, settings, machine)
    graph = build_graph(subject.model)
    check_tokenizer(subject.model.metadata)
    if machine:
        profile = choose_profile(machine)
        return plan_model(graph, machine, profile, subject.settings, quants=subject.quants)
    return preview(Home.from_environment(), subject.model, subject.settings, subject.name, subject.quants)


def _find(argument: str, settings: Settings, machine: Machine | None) -> Subject:
    """A model in the library is planned as `moebox start` would: with its stored settings, under the given ones."""
    if stored := find_stored(argument):
        merged = stored.settings.model_copy(update=settings.model_dump(exclude_none=True))
        return Subject(open_model(stored.path), merged, stored.name)
    spelt = absolute_ref(argument)
    if spelt.startswith("/") or "/" not in spelt:
        return Subject(open_model(resolve_model(argument)), settings)
    from appliance.library.fetch import read_remote  # the hub's libraries are slow to import

    ref = parse_ref(argument)
    quant, model, quants = read_remote(ref, machine)
    if ref.quant == AUTO:
        print(f"This is the plan of {ref.with_quant(quant)}.", file=sys.stderr)
    return Subject(model, settings, quants=quants)
