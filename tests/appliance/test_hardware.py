"""Detection on fake sysfs and procfs trees with a fake NVML."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from appliance.hardware.detect import detect_machine, survey_machine
from appliance.hardware.gpus import GpuUse
from appliance.hardware.known_cards import card_warnings
from appliance.hardware.machine_file import machine_to_dict, machine_to_yaml, read_machine
from appliance.hardware.profiles import choose_profile
from appliance.hardware.use import HostMeter, HostUse, NodeUse
from engine.errors import MoeboxError
from engine.planner.machine import Cpu, Gpu, Limits, Node, parse_cpu_list
from engine.planner.threads import choose_threads
from engine.units import GIB, MIB
from tests.support.daemon import MOEBOX
from tests.support.shapes import QWEN3, plan_on, shape_graph

X86 = "processor\t: 0\nmodel name\t: AMD  Ryzen 7\nflags\t\t: sse2 fma f16c avx2\nvmx flags\t: ept\n\n"
ARM = "processor\t: 0\nFeatures\t: fp asimd asimddp {}\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"
V1_UNLIMITED = 9223372036854771712


class Nvml(SimpleNamespace):
    """Each card is a dict of answers by query. An answer that is an error is raised, as is a missing one."""

    NVML_CLOCK_MEM = pynvml.NVML_CLOCK_MEM
    NVML_TEMPERATURE_GPU = pynvml.NVML_TEMPERATURE_GPU
    NVMLError = pynvml.NVMLError
    NVMLError_LibraryNotFound = pynvml.NVMLError_LibraryNotFound

    def __init__(self, *cards, error=None):
        super().__init__(
            nvmlInit=lambda: self.answer(error),
            nvmlShutdown=lambda: None,
            nvmlSystemGetDriverVersion=lambda: "550.120",
            nvmlDeviceGetCount=lambda: len(cards),
            nvmlDeviceGetHandleByIndex=lambda index: self.answer(cards[index]),
        )

    def __getattr__(self, name):
        refusal = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return lambda card, *_: self.answer(card.get(name.removeprefix("nvmlDeviceGet"), refusal))

    @staticmethod
    def answer(value):
        if isinstance(value, Exception):
            raise value
        return value


NO_LIBRARY = Nvml(error=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
RTX_4090 = {
    "Name": "NVIDIA GeForce RTX 4090",
    "UUID": "GPU-a",
    "CudaComputeCapability": (8, 9),
    "MemoryInfo": SimpleNamespace(total=24564 * MIB, free=15900 * MIB),
    "PciInfo": SimpleNamespace(domain=0, bus=0xC1, device=0),
    "MaxPcieLinkGeneration": 4,
    "CurrPcieLinkWidth": 16,
}


def desktop():
    """Eight cores of one thread each, and 64 GiB of which 60 are available."""
    return {
        "proc/cpuinfo": X86 * 8,
        "proc/meminfo": f"MemTotal:  {64 << 20} kB\nMemFree:  {1 << 20} kB\nMemAvailable:  {60 << 20} kB\n",
        "sys/devices/system/cpu/online": "0-7",
        **topology(range(8), siblings=str),
    }


def topology(cpus, siblings, package=lambda cpu: 0):
    files = {}
    for cpu in cpus:
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings(cpu)
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = package(cpu)
    return files


def numa(nodes):
    """Of each node's memory a quarter is free, a quarter is page cache and a quarter is tmpfs."""
    files = {"sys/devices/system/node/online": ",".join(map(str, nodes))}
    for number, (cpus, gib) in nodes.items():
        eighths = {"MemTotal": 8, "MemFree": 2, "Active(file)": 1, "Inactive(file)": 1, "FilePages": 4, "Shmem": 2}
        lines = (f"Node {number} {name}:   {share * gib << 17} kB" for name, share in eighths.items())
        files[f"sys/devices/system/node/node{number}/meminfo"] = "\n".join(lines)
        files[f"sys/devices/system/node/node{number}/cpulist"] = cpus
    return files


def cgroup_v2(own, files):
    return {
        "proc/self/cgroup": f"0::{own}",
        "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }


def cgroup_v1(own, files, subtree="/"):
    return {
        "proc/self/cgroup": f"4:memory:{own}\n2:cpu,cpuacct:{own}\n0::/",
        "proc/self/mountinfo": f"37 36 0:33 {subtree} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"40 36 0:36 {subtree} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }


def v1_quota(folder, quota):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture(autouse=True)
def environment(monkeypatch, home):
    monkeypatch.setenv("MOEBOX_HOME", str(home.path))


@pytest.fixture
def detect(tmp_path):
    def detect(files=None, arch="x86_64", affinity=range(8), nvml=NO_LIBRARY, engine_cpus=None):
        for name, text in (desktop() | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return survey_machine(tmp_path, arch, set(affinity), nvml, engine_cpus)

    return detect


def test_a_plain_desktop(detect):
    assert machine_to_dict(detect()) == {
        "cpu": {
            "model": "AMD Ryzen 7",
            "arch": "x86_64",
            "sockets": 1,
            "flags": ["avx2", "fma", "f16c"],
            "threads_per_core": 1,
        },
        "nodes": [{"cpus": "0-7", "cores": 8, "memory_mib": 65536, "available_mib": 61440}],
        "gpus": [],
        "notes": ["No NVIDIA driver was found: its library, libnvidia-ml.so.1, is not installed."],
    }


def test_two_sockets_with_smt(detect):
    files = topology(range(8), lambda cpu: f"{cpu % 4},{cpu % 4 + 4}", lambda cpu: cpu % 4 // 2)
    machine = detect(files | numa({0: ("0-1,4-5", 32), 1: ("2-3,6-7", 16)}))
    assert (machine.cpu.sockets, machine.cpu.threads_per_core) == (2, 2)
    assert machine.nodes == (Node("0-1,4-5", 2, 32768, 16384), Node("2-3,6-7", 2, 16384, 8192))


def test_adjacent_smt_siblings_beside_cores_with_one_thread(detect):
    (node,) = detect(topology(range(4), lambda cpu: f"{cpu & 2}-{cpu | 1}")).nodes
    assert (node.cores, node.core_cpus) == (6, "0,2,4-7")


def test_nodes_without_memory_or_cpus_keep_the_kernels_numbers(detect):
    nodes = detect(numa({0: ("0-7", 0), 2: ("", 16)})).nodes
    assert nodes == (Node("0-7", 8, 0, 0), Node("", 0, 0, 0), Node("", 0, 16384, 8192))


def test_a_cpuset_hides_cpus_and_the_memory_of_other_nodes(detect):
    files = numa({0: ("0-3", 32), 1: ("4-7", 32)}) | {"proc/self/status": "Name:\tpython\nMems_allowed_list:\t1"}
    machine = detect(files, affinity=range(4, 8))
    assert machine.nodes == (Node("", 0, 32768, 0), Node("4-7", 4, 32768, 16384))
    assert machine.limits == Limits(cpus=4)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        (cgroup_v2("/", {"cpu.max": "400000 100000"}), 4),
        (cgroup_v2("/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}), 1.5),
        (cgroup_v2("/a", {"a/cpu.max": "6400000 100000"}), None),
        (cgroup_v1("/a/b", v1_quota("a", 400000) | v1_quota("a/b", -1)), 4),
        (cgroup_v1("/docker/x/app", v1_quota(".", 400000) | v1_quota("app", 200000), subtree="/docker/x"), 2),
        (cgroup_v1("/a\\x2db/app", v1_quota("app", 200000), subtree="/a\\134x2db"), 2),
        (cgroup_v1("/", v1_quota(".", -1)), None),
    ],
)
def test_the_tightest_cpu_quota_counts(detect, files, cpus):
    assert detect(files).limits == Limits(cpus=cpus)


@pytest.mark.parametrize(
    "limit",
    [
        {"files": cgroup_v2("/", {"cpu.max": "400000 100000"})},
        {"files": cgroup_v1("/", v1_quota(".", 400000))},
        {"affinity": range(2, 6)},
    ],
)
def test_four_of_eight_cpus_means_four_threads_and_the_limit_is_named(detect, limit):
    threads = choose_threads(detect(**limit), None)
    assert threads.count == 4
    assert "allows 4 CPUs" in threads.reason


def v2_memory(folder, limit, anon_gib, cache_gib=0, high="max"):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.high": high,
        f"{folder}/memory.current": (anon_gib + cache_gib) * GIB,
        f"{folder}/memory.stat": f"anon {anon_gib * GIB}\nactive_file 0\ninactive_file {cache_gib * GIB}",
    }


def v1_memory(limit, inherited, anon_gib, cache_gib):
    return {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": (anon_gib + cache_gib) * GIB,
        "memory/memory.stat": f"hierarchical_memory_limit {inherited}\ntotal_active_file {cache_gib * GIB}",
    }


@pytest.mark.parametrize(
    ("files", "limit_mib", "available_gib"),
    [
        (cgroup_v2("/", v2_memory(".", 32 * GIB, 1, 21)), 32768, 31),
        (cgroup_v2("/a/b", v2_memory("a", 32 * GIB, 28) | v2_memory("a/b", 16 * GIB, 1)), 16384, 4),
        (cgroup_v2("/a", v2_memory("a", "max", 9, high=8 * GIB)), 8192, 0),
        (cgroup_v2("/a", v2_memory("a", "max", 1)), None, 60),
        (cgroup_v1("/", v1_memory(32 * GIB, 32 * GIB, 1, 21)), 32768, 31),
        (cgroup_v1("/", v1_memory(V1_UNLIMITED, 8 * GIB, 2, 3)), 8192, 6),
        (cgroup_v1("/", v1_memory(V1_UNLIMITED, V1_UNLIMITED, 2, 3)), None, 60),
    ],
)
def test_a_memory_limit_counts_other_use_and_not_page_cache(detect, files, limit_mib, available_gib):
    machine = detect(files)
    assert machine.limits == Limits(memory_mib=limit_mib)
    assert machine.nodes[0].available_mib == available_gib * 1024


@pytest.mark.parametrize(
    "cgroup",
    [
        lambda cache_gib: cgroup_v1("/", v1_memory(32 * GIB, 32 * GIB, 1, cache_gib)),
        lambda cache_gib: cgroup_v2("/", v2_memory(".", 32 * GIB, 1, cache_gib)),
    ],
    ids=["v1", "v2"],
)
def test_the_page_cache_that_a_load_leaves_does_not_change_the_next_plan(detect, cgroup):
    """The model is 17 GiB."""
    cold, *warm = (plan_on(detect(cgroup(cache_gib)), shape_graph(QWEN3)) for cache_gib in (0, 21, 31))
    assert cold.fits and warm == [cold, cold]


def test_a_memory_limit_is_shared_between_nodes(detect):
    machine = detect(numa({0: ("0-3", 64), 1: ("4-7", 32)}) | cgroup_v2("/", v2_memory(".", 13 * GIB, 1)))
    assert [node.available_mib for node in machine.nodes] == [8192, 4096]


def test_arm64_has_the_features_that_all_its_cores_share(detect):
    machine = detect({"proc/cpuinfo": ARM.format("i8mm", "0xd4f") + ARM.format("", "0xfff")}, arch="aarch64")
    assert machine.cpu == Cpu("Arm Neoverse V2 and aarch64 processor 0x41:0xfff", "aarch64", 1, ("asimd", "asimddp"), 1)
    assert choose_profile(machine).isas == ("neon", "portable")


def test_a_sandbox_without_sysfs(tmp_path):
    with pytest.raises(MoeboxError, match="/proc mounted"):
        survey_machine(tmp_path, "x86_64", {0, 1}, NO_LIBRARY)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 2048 kB\nMemFree: 1024 kB\n")
    assert survey_machine(tmp_path, "x86_64", {0, 1}, NO_LIBRARY).nodes == (Node("0-1", 2, 2, 1),)


def test_cards_are_listed_with_none_for_what_the_driver_refuses(detect, tmp_path):
    lost = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    nvml = Nvml(RTX_4090, lost, {"Name": "NVIDIA GB10", "UUID": "GPU-b"})
    machine = detect({"sys/bus/pci/devices/0000:c1:00.0/numa_node": 0}, nvml=nvml)
    assert machine.gpus == (
        Gpu("NVIDIA GeForce RTX 4090", "GPU-a", "8.9", 24564, 15900, 4, 16, 0),
        Gpu("NVIDIA GB10", "GPU-b"),
    )
    reasons = " ".join(choose_profile(machine).reasons)
    assert "RTX 4090: the ada profile" in reasons
    assert "GPU 1 is not listed" in reasons
    machine = replace(machine, gpus=(machine.gpus[0], Gpu("NVIDIA GB10", "GPU-b", "12.1")))
    (tmp_path / "machine.yaml").write_text(machine_to_yaml(machine))
    assert read_machine(tmp_path / "machine.yaml") == machine


@pytest.mark.parametrize(
    ("code", "reason"),
    [(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "not installed"), (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatch")],
)
def test_a_missing_or_broken_driver_means_no_gpus_and_a_reason(detect, code, reason):
    machine = detect(nvml=Nvml(error=pynvml.NVMLError(code)))
    assert machine.gpus == ()
    assert reason in choose_profile(machine).reasons[-1]


def test_a_cards_bandwidth_comes_from_its_memory_clock_and_bus(detect):
    (gpu,) = detect(nvml=Nvml(RTX_4090 | {"MaxClockInfo": 10501, "MemoryBusWidth": 384})).gpus
    assert gpu.memory_gbps == 1008  # as NVIDIA publishes


def pci(address, vendor, kind):
    files = {"vendor": vendor, "class": kind, "device": "0x744c"}
    return {f"sys/bus/pci/devices/0000:{address}:00.0/{name}": text for name, text in files.items()}


def test_other_makers_cards_are_named_as_unsupported(detect):
    cards = pci("03", "0x1002", "0x030000") | pci("04", "0x8086", "0x038000") | pci("05", "0x10de", "0x030200")
    others = pci("06", "0x1a03", "0x030000") | pci("07", "0x8086", "0x020000") | pci("08", "0x1002", "0x040300")
    _, amd, intel, nvidia = detect(cards | others).notes
    assert amd.startswith("The AMD GPU at PCI 0000:03:00.0 (device 0x744c) is unsupported")
    assert intel.startswith("The Intel GPU at PCI 0000:04:00.0")
    assert "0000:05:00.0" in nvidia and "install NVIDIA's driver" in nvidia
    machine = detect(nvml=Nvml(RTX_4090))
    assert machine.notes == (amd, intel)
    assert amd in choose_profile(machine).reasons


def test_a_card_that_the_container_was_not_given_is_a_warning(detect, home):
    cards = pci("05", "0x10de", "0x030200") | pci("06", "0x10de", "0x030000")
    assert len(card_warnings(detect(cards), home)) == 2
    (warning,) = card_warnings(detect(nvml=Nvml(RTX_4090)), home)
    assert warning.startswith("Of the host's 2 NVIDIA GPUs, 1 is out of reach")
    assert not card_warnings(detect(nvml=Nvml(RTX_4090, RTX_4090 | {"UUID": "GPU-b"})), home)


def test_sibling_containers_are_not_bound_by_the_daemons_cgroup(detect):
    free = detect()
    limits = cgroup_v2("/", {"cpu.max": "100000 100000", "memory.max": 1 << 30, "memory.current": 0})
    assert detect(limits, affinity=[3]).limits.memory_mib == 1024
    assert detect(affinity=[3], engine_cpus=8) == free
    assert detect(affinity=[2, 3], engine_cpus=2).nodes[0].cpus == "2-3"  # an engine that is confined itself


def test_live_use_is_by_node_and_by_card(detect, tmp_path):
    def stat(*rows):
        return {
            "proc/stat": "cpu  9 9 9 9 9 9 9 9 9 9\n" + "\n".join(f"cpu{cpu} {row}" for cpu, row in enumerate(rows))
        }

    card = RTX_4090 | {"UtilizationRates": SimpleNamespace(gpu=0), "PowerUsage": 310_600}
    detect(numa({0: ("0", 32), 1: ("1", 32)}) | stat(*["10 0 10 10 10 0 0 0 0 0"] * 2))
    meter = HostMeter(tmp_path, Nvml(card, pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)))
    detect(stat("80 0 20 20 20 0 0 0 70 0", "10 0 10 110 10 0 0 0 0 0"))
    assert meter.read() == HostUse(
        cpu_percent=40,
        memory_used_mib=4096,
        memory_cached_mib=59 * 1024,
        memory_mib=65536,
        nodes=(NodeUse(80, 32768, 16384), NodeUse(0, 32768, 16384)),
        gpus=(GpuUse("GPU-a", "NVIDIA GeForce RTX 4090", 0, 8664, 24564, None, 311),),
    )
    assert HostMeter(tmp_path, NO_LIBRARY).read().gpus == ()


def rated(file, speeds):
    return {f"sys/devices/system/cpu/cpu{cpu}/{file}": speed for cpu, speed in enumerate(speeds)}


@pytest.mark.parametrize(
    ("files", "slow"),
    [
        ({"sys/devices/cpu_atom/cpus": "4-11"}, "4-7"),
        (rated("cpu_capacity", [446] * 4 + [1024] * 4), "0-3"),
        (rated("cpu_capacity", [1024] * 8) | rated("cpufreq/cpuinfo_max_freq", [5100000, 3300000] * 4), "1,3,5,7"),
        (rated("cpufreq/cpuinfo_max_freq", [5300000] * 2 + [4900000] * 6), None),
    ],
)
def test_slow_cores_are_told_from_fast_ones(detect, files, slow):
    assert detect(files).nodes[0].slow_cpus == slow


def test_the_command_describes_this_machine_in_any_locale_as_a_machine_file(tmp_path):
    def hardware(*flags, **env):
        return subprocess.run(
            [*MOEBOX, "hardware", *flags], env=os.environ | env, capture_output=True, check=True
        ).stdout

    (tmp_path / "machine.yaml").write_bytes(hardware())
    (tmp_path / "machine.json").write_bytes(hardware("--json", LC_ALL="zh_CN.UTF-8", LANGUAGE="zh_CN"))
    plain, chinese = read_machine(tmp_path / "machine.yaml"), read_machine(tmp_path / "machine.json")
    assert plain.cpu == chinese.cpu == detect_machine().cpu
    assert {cpu for node in chinese.nodes for cpu in parse_cpu_list(node.cpus)} == os.sched_getaffinity(0)
