"""Finds the Machine that this process runs on. It reads the kernel's files and NVML, never a tool's output."""

import os
import platform
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pynvml

from appliance.hardware.cgroups import cpu_quota, memory_limit
from appliance.hardware.cpu import CPUS, read_cpu
from appliance.hardware.gpus import survey_gpus
from appliance.hardware.kernel_files import read_text
from appliance.hardware.nodes import read_nodes
from appliance.hardware.pci import unlisted_cards
from engine.planner.machine import Limits, Machine, Node, parse_cpu_list
from engine.units import MIB


def detect_machine() -> Machine:
    # The kernel keeps the affinity inside the cgroup's cpuset, so it stands for both.
    return survey_machine(Path("/"), platform.machine(), os.sched_getaffinity(0), pynvml)


def survey_machine(root: Path, arch: str, affinity: Set[int], nvml: ModuleType) -> Machine:
    online = parse_cpu_list(read_text(root / CPUS / "online")) or sorted(affinity)
    nodes = read_nodes(root, affinity)

    cpus = min(float(len(affinity)), cpu_quota(root) or len(affinity))
    memory_mib = None
    if memory := memory_limit(root):
        nodes = _within(nodes, memory.available_bytes // MIB)
        if memory.limit_bytes // MIB < sum(node.memory_mib for node in nodes):
            memory_mib = memory.limit_bytes // MIB

    survey = survey_gpus(root, nvml)
    return Machine(
        cpu=read_cpu(root, arch, online),
        nodes=nodes,
        limits=Limits(cpus if cpus < len(online) else None, memory_mib),
        driver=survey.driver,
        gpus=survey.gpus,
        notes=(*survey.notes, *unlisted_cards(root, nvidia_listed=bool(survey.gpus))),
    )


def _within(nodes: tuple[Node, ...], allowed_mib: int) -> tuple[Node, ...]:
    """A cgroup's allowance belongs to no node, so each node gives up the same share of what it has available."""
    total = sum(node.available_mib for node in nodes)
    if total <= allowed_mib:
        return nodes
    return tuple(replace(node, available_mib=node.available_mib * allowed_mib // total) for node in nodes)
