"""The processor: its name, its instruction sets and how its logical CPUs form cores."""

import re
from collections.abc import Iterable
from pathlib import Path

from appliance.hardware.kernel_files import read_text
from engine.planner.machine import Cpu

CPUS = "sys/devices/system/cpu"

# The features that matter to matrix kernels, by their names in /proc/cpuinfo: x86-64's, then arm64's.
FLAGS = (
    *("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vbmi"),
    *("avx512_vnni", "avx512_bf16", "avx_vnni", "amx_tile", "amx_int8", "amx_bf16"),
    *("asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2"),
)

# arm64 gives no model name, only an implementer and a part number.
ARM_MODELS = {
    ("0x41", "0xd0b"): "Arm Cortex-A76",
    ("0x41", "0xd0c"): "Arm Neoverse N1",
    ("0x41", "0xd40"): "Arm Neoverse V1",
    ("0x41", "0xd49"): "Arm Neoverse N2",
    ("0x41", "0xd4f"): "Arm Neoverse V2",
}


def read_cpu(root: Path, arch: str, online: Iterable[int]) -> Cpu:
    cpuinfo = read_text(root / "proc/cpuinfo")
    # A thread may land on any core, so only what every core has counts.
    features = [set(line.split()) for line in _values(cpuinfo, "flags|Features")] or [set()]
    shared = set.intersection(*features)
    packages = {read_text(root / CPUS / f"cpu{cpu}/topology/physical_package_id") for cpu in online}
    return Cpu(_model(cpuinfo, arch), arch, len(packages), tuple(flag for flag in FLAGS if flag in shared))


def one_cpu_per_core(root: Path, cpus: Iterable[int]) -> list[int]:
    first: dict[str | int, int] = {}
    for cpu in sorted(cpus):
        first.setdefault(read_text(root / CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu, cpu)
    return list(first.values())


def _model(cpuinfo: str, arch: str) -> str:
    if names := _values(cpuinfo, "model name"):
        return " ".join(names[0].split())
    parts = dict.fromkeys(zip(_values(cpuinfo, "CPU implementer"), _values(cpuinfo, "CPU part"), strict=False))
    names = [ARM_MODELS.get(part, f"{arch} processor {':'.join(part)}") for part in parts]
    return " and ".join(names) or f"{arch} processor"


def _values(cpuinfo: str, key: str) -> list[str]:
    return re.findall(rf"^(?:{key})[ \t]*:[ \t]*(.+)$", cpuinfo, re.MULTILINE)
