"""What the planner knows of a computer, and of the profile that was chosen for it."""

from dataclasses import dataclass, field

from engine.settings import Isa


@dataclass(frozen=True)
class Cpu:
    model: str
    arch: str
    sockets: int
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Node:
    """A NUMA node. It may have CPUs and no memory, or memory and no CPUs."""

    cpus: str  # the logical CPUs that this process may use, in the kernel's list format: "0-15,32-47"
    cores: int  # the physical cores among them
    memory_mib: int
    available_mib: int  # free memory, and page cache that can be reclaimed
    read_gbps: float | None = None
    core_cpus: str | None = None  # one logical CPU of each core; where absent, the first `cores` of `cpus`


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


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    nodes: tuple[Node, ...]
    limits: Limits = field(default_factory=Limits)
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class Profile:
    """What follows from the hardware profiles that a machine matches."""

    name: str
    isas: tuple[Isa, ...]  # the kernels that this CPU can run, fastest first
    reasons: tuple[str, ...] = ()


def parse_cpu_list(text: str) -> list[int]:
    """Reads the kernel's list format: "0-2,8" is [0, 1, 2, 8]."""
    ranges = (part.partition("-") for part in text.split(",") if part.strip())
    return [cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)]
