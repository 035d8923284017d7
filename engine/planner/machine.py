"""What the planner knows of a computer, and of the profile that was chosen for it."""

from dataclasses import dataclass, field
from typing import Literal

from engine.settings import Isa

Image = Literal["cpu", "cuda12", "cuda13"]
HalfType = Literal["f16", "bf16"]


@dataclass(frozen=True)
class Cpu:
    model: str
    arch: str
    sockets: int
    flags: tuple[str, ...]
    threads_per_core: int | None = None  # above 1 with SMT


@dataclass(frozen=True)
class Node:
    """A NUMA node. It may have CPUs and no memory, or memory and no CPUs."""

    cpus: str  # the logical CPUs that this process may use, in the kernel's list format: "0-15,32-47"
    cores: int  # the physical cores among them
    memory_mib: int
    available_mib: int  # free memory, and page cache that can be reclaimed
    read_gbps: float | None = None  # what all of `cores` read from this node's memory, within the CPU quota
    int8_gops: float | None = None  # what they compute, in 8-bit operations; a multiply-add is two
    core_cpus: str | None = None  # one logical CPU of each core; where absent, the first `cores` of `cpus`
    slow_cpus: str | None = None  # those of `cpus` that are efficiency cores, where the cores are unequal


@dataclass(frozen=True)
class Limits:
    """What a cgroup allows. None is no limit."""

    cpus: float | None = None
    memory_mib: int | None = None


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA card. None is what the driver would not tell, and never means zero."""

    name: str
    uuid: str
    compute_capability: str | None = None
    memory_mib: int | None = None
    free_mib: int | None = None
    pcie_gen: int | None = None
    pcie_width: int | None = None
    node: int | None = None
    memory_gbps: float | None = None  # the peak, from the memory's clock and the width of its bus


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    nodes: tuple[Node, ...]
    limits: Limits = field(default_factory=Limits)
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    notes: tuple[str, ...] = ()  # what could not be seen, measured or listed, and why


@dataclass(frozen=True)
class GpuProfile:
    """What follows for one card that can be used."""

    uuid: str
    half_type: HalfType
    reserve_mib: int  # what a worker takes on the card besides its allocations, the CUDA context included
    memory_gbps: float  # the peak
    tflops: float  # the peak of a dense matrix product in `half_type`
    read_efficiency: float  # the share of `memory_gbps` that decode reaches
    compute_efficiency: float  # the share of `tflops` that prefill reaches


@dataclass(frozen=True)
class Profile:
    """What follows from the hardware profiles that a machine matches."""

    name: str
    isas: tuple[Isa, ...]  # the instruction sets that this CPU has, best first
    reasons: tuple[str, ...] = ()
    image: Image = "cpu"
    read_efficiency: float = 0.8  # the share of a node's `read_gbps` that decode reaches
    compute_efficiency: float = 0.5  # the share of a node's `int8_gops` that prefill reaches
    core_read_gbps: float = 4.0  # assumed of each core, where a node has no `read_gbps`
    core_int8_gops: float = 10.0  # assumed of each core, where a node has no `int8_gops`
    gpus: tuple[GpuProfile, ...] = ()  # in the Machine's order; `reasons` explains a card that is absent


def parse_cpu_list(text: str) -> list[int]:
    """Reads the kernel's list format: "0-2,8" is [0, 1, 2, 8]."""
    ranges = (part.partition("-") for part in text.split(",") if part.strip())
    return [cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)]
