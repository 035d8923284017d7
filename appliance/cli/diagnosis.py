"""Tries the CPU kernels, each GPU and Docker, and prints what it finds."""

import json
import platform
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from appliance.hardware.detect import detect_machine
from appliance.hardware.machine_file import machine_to_dict
from appliance.hardware.profiles import choose_profile
from appliance.home import Home
from appliance.workers.choice import docker_report
from engine.backends.choice import load_backend
from engine.backends.cpu import _native
from engine.backends.cpu.selfcheck import trusted_kernels
from engine.backends.cuda.backend import CudaBackend
from engine.errors import MoeboxError, escaped
from engine.families import build_graph
from engine.measure.specimen import write_specimen
from engine.modelfile.mapping import MappedWeights
from engine.modelfile.model import ModelFile, open_model
from engine.modelfile.weight_types import WEIGHT_TYPES
from engine.planner.machine import Machine, Profile
from engine.planner.planner import plan_model
from engine.settings import Settings
from engine.units import MIB, format_bytes

# The last layer's experts stay on the CPU, so that the hand-off and the expert cache are tried too.
RULES = """
- {{match: {{name: 'layers.3.*experts$'}}, replace: {{class: default, kwargs: {{generate_device: cpu}}}}}}
- {{match: {{name: '.*'}}, replace: {{class: default, kwargs: {{generate_device: 'cuda:{index}'}}}}}}
"""


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "failed", "absent"]  # what is absent, Moebox does without
    lines: tuple[str, ...]


def diagnose(as_json: bool) -> bool:
    """Whether no check failed."""
    home, machine = Home.from_environment(), detect_machine()
    software = {"moebox": version("moebox"), "python": platform.python_version(), "system": platform.platform()}
    if not as_json:
        print(*_heading(software, machine), sep="\n", flush=True)
    checks = []
    for check in _checks(machine, choose_profile(machine, home), home):
        checks.append(check)
        if not as_json:
            print(f"\n{check.name}: {check.state}", *map(escaped, check.lines), sep="\n  ", flush=True)
    ok = all(check.state != "failed" for check in checks)
    if as_json:
        report = {"ok": ok, **software, "machine": machine_to_dict(machine), "checks": list(map(asdict, checks))}
        print(json.dumps(report, indent=2))
    return ok


def _heading(software: dict[str, str], machine: Machine) -> Iterator[str]:
    yield "Moebox {moebox}, Python {python}, {system}".format(**software)
    cores, memory = (sum(getattr(node, each) for node in machine.nodes) for each in ("cores", "memory_mib"))
    yield f"{machine.cpu.model}: {cores} cores, {format_bytes(memory * MIB)} of RAM, NUMA nodes: {len(machine.nodes)}"
    yield from machine.notes


def _checks(machine: Machine, profile: Profile, home: Home) -> Iterator[Check]:
    with tempfile.TemporaryDirectory(prefix="moebox-doctor-") as folder:
        write_specimen(path := Path(folder, "specimen.gguf"))
        model = open_model(path)
        yield _check_cpu(model)
        yield from (_check_gpu(model, machine, profile, index) for index in range(len(machine.gpus)))
    if not machine.gpus:
        yield Check("GPU", "absent", ("no NVIDIA card was found, so models run on the CPU",))
    docker = docker_report(home)
    yield Check("Docker", "ok" if docker.usable else "absent", docker.lines)


def _check_cpu(model: ModelFile) -> Check:
    graph, weights = build_graph(model), MappedWeights(model)
    faults = {isa: trusted_kernels(isa, graph, weights)[1] for isa in _native.available_isas()[:-1]}  # type: ignore[arg-type]
    agrees = f"agrees with the portable kernels on all {len(WEIGHT_TYPES)} weight types"
    lines = tuple(line for isa, notes in faults.items() for line in notes or [f"{isa} {agrees}"])
    return Check("CPU", "failed" if any(faults.values()) else "ok", lines or ("only the portable kernels run here",))


def _check_gpu(model: ModelFile, machine: Machine, profile: Profile, index: int) -> Check:
    gpu = machine.gpus[index]
    free = "unknown" if gpu.free_mib is None else format_bytes(gpu.free_mib * MIB)
    facts = f"{gpu.name}, compute capability {gpu.compute_capability}, driver {machine.driver}, free memory {free}"
    if all(each.uuid != gpu.uuid for each in profile.gpus):
        return Check(f"GPU {index}", "failed", (facts, *choose_profile(replace(machine, notes=())).reasons))
    limit = "4GiB" if gpu.memory_mib is None else None  # a card that does not tell its memory needs one
    settings = Settings(
        rules=RULES.format(index=index), expert_cache=True, vram_limit=limit, chunk_size=64, max_batch=1, threads=1
    )
    try:
        graph = build_graph(model)
        plan = plan_model(graph, machine, profile, settings)
        plan.require_fit()
        backend = load_backend(model, graph, plan, settings)
    except MoeboxError as error:
        return Check(f"GPU {index}", "failed", (facts, str(error)))
    if isinstance(backend, CudaBackend):
        backend.close()
    passed = f"agrees with the CPU on all {len(WEIGHT_TYPES)} weight types, and replays a captured step"
    return Check(f"GPU {index}", "failed" if backend.degraded else "ok", (facts, *(backend.degraded or [passed])))
