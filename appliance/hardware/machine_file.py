"""A Machine as the document that `moebox hardware` prints and `moebox plan --hardware` reads."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from appliance.hardware.cpu import ARCHES, misspelt_flag
from engine.errors import suggestion
from engine.planner.machine import Machine, Node, parse_cpu_list
from engine.yaml_file import Document, read_yaml_text

MAX_NODES = MAX_GPUS = 64
MAX_RANGES = 1024  # in a list of CPUs

Mistake = tuple[object, str, str] | tuple[object, str, str, str]  # the arguments of Document.error


def read_machine(path: Path) -> Machine:
    document = Document(read_yaml_text(path), str(path), Machine)
    machine = document.value
    if mistake := next(_mistakes(machine), None):
        raise document.error(*mistake)
    cpu = machine.cpu
    return replace(machine, cpu=replace(cpu, arch=ARCHES[cpu.arch.lower()], flags=tuple(map(str.lower, cpu.flags))))


def machine_to_dict(machine: Machine) -> dict[str, Any]:
    """What is unknown or unlimited is left out."""
    fields = asdict(machine, dict_factory=_known)
    return {name: value for name, value in fields.items() if value or name not in ("limits", "notes")}


def machine_to_yaml(machine: Machine) -> str:
    """One line for each node, card and note."""
    fields = machine_to_dict(machine)
    notes = {"notes": fields.pop("notes")} if machine.notes else {}
    text = yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=float("inf"))
    return text + (yaml.safe_dump(notes, width=float("inf")) if notes else "")


def _known(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields if value is not None}


def _mistakes(machine: Machine) -> Iterator[Mistake]:
    """What is wrong between fields, each of which is right alone."""
    cpu = machine.cpu
    if cpu.arch.lower() not in ARCHES:
        yield cpu, f"arch cannot be {cpu.arch!r}", suggestion(cpu.arch, ARCHES.values()), "arch"
    for flag in cpu.flags:
        if meant := misspelt_flag(flag.lower()):
            yield cpu, f"there is no flag {flag!r}", f"did you mean {meant}?", "flags"
    if len(machine.nodes) > MAX_NODES or len(machine.gpus) > MAX_GPUS:
        yield machine, f"there are over {MAX_NODES} nodes or {MAX_GPUS} cards", "describe one machine"
    if not any(node.cores for node in machine.nodes):
        yield machine, "no node has any cores", "list a node with its cpus and cores"
    taken: set[int] = set()
    for node in machine.nodes:
        yield from _node_mistakes(node, taken)
        taken.update(parse_cpu_list(node.cpus))
    for index, gpu in enumerate(machine.gpus):
        if gpu.uuid in (other.uuid for other in machine.gpus[:index]):
            yield gpu, f"two cards have the uuid {gpu.uuid}", "give each its own"
        if gpu.compute_capability is None:  # without its memory alone, a plan asks for --vram-limit
            lacks_memory = gpu.memory_mib is None and gpu.free_mib is None
            missing = "compute_capability" + " and no memory_mib" * lacks_memory
            remedy = (
                "add what `nvidia-smi --query-gpu=compute_cap,memory.total --format=csv` prints, or remove the card"
            )
            yield gpu, f"the card {gpu.name} has no {missing}", remedy
        if gpu.memory_mib is not None and (gpu.free_mib or 0) > gpu.memory_mib:
            yield gpu, f"free_mib is {gpu.free_mib}, more than the card has", f"write at most {gpu.memory_mib}"
        if (gpu.node or 0) >= len(machine.nodes):
            yield gpu, f"there is no node {gpu.node}", f"number the nodes from 0 to {len(machine.nodes) - 1}"


def _node_mistakes(node: Node, taken: set[int]) -> Iterator[Mistake]:
    subsets = {"core_cpus": node.core_cpus or "", "slow_cpus": node.slow_cpus or ""}
    if any(each.count(",") >= MAX_RANGES for each in (node.cpus, *subsets.values(), ",".join(node.l3_cpus or ()))):
        yield node, f"a list of CPUs has over {MAX_RANGES} parts", 'write ranges, like "0-15,32-47"'
    cpus = parse_cpu_list(node.cpus)
    if len(taken.union(cpus)) < len(taken) + len(cpus):
        yield node, f"cpus {node.cpus!r:.80} repeats a CPU", "list each CPU once, in one node"
    if node.cores > len(cpus):
        yield node, f"cores is {node.cores}, and cpus lists {len(cpus)}", "list at least one CPU for each core"
    for name, subset in subsets.items():
        if not set(parse_cpu_list(subset)) <= set(cpus):
            yield node, f"{name} has a CPU that is not in cpus", "list only this node's CPUs"
    if node.core_cpus and len(parse_cpu_list(node.core_cpus)) != node.cores:
        yield node, f"core_cpus does not list {node.cores} CPUs", "list one CPU of each core"
    if node.l3_cpus and sorted(parse_cpu_list(",".join(node.l3_cpus))) != sorted(cpus):
        yield node, "l3_cpus does not list each of cpus once", 'list every group, like ["0-7,16-23", "8-15,24-31"]'
    if (node.decode_threads or 0) > node.cores:
        yield node, f"decode_threads is {node.decode_threads}, more than the cores", f"write at most {node.cores}"
    if node.available_mib > node.memory_mib:
        yield node, f"available_mib is {node.available_mib}, more than it has", f"write at most {node.memory_mib}"
