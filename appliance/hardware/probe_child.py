"""The probe's process. Its argument is a Machine, and it prints a ProbeResult, both in JSON."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic import TypeAdapter

from appliance.hardware.load import LoadMeter
from appliance.hardware.probe import NodeRates, ProbeResult, allowed_cpus, probe_bytes
from engine.backends.cpu import _native
from engine.backends.cpu.memory import allocate
from engine.planner.machine import Machine, Node, parse_cpu_list
from engine.planner.threads import choose_threads


def take_reading(machine: Machine) -> ProbeResult:
    meter = LoadMeter(allowed_cpus(machine))
    shares = {each.node: each.threads for each in choose_threads(machine, None).nodes}
    threads = [shares.get(index, 0) for index in range(len(machine.nodes))]
    # Nodes work at the same time in decode, so they do here.
    with ThreadPoolExecutor(len(shares)) as pool:
        nodes = tuple(pool.map(partial(_measure, machine), machine.nodes, threads))
    return ProbeResult(nodes=nodes, others_cpus=meter.read())


def _measure(machine: Machine, node: Node, threads: int) -> NodeRates | None:
    if not threads:
        return None
    cpus = parse_cpu_list(node.core_cpus or node.cpus)[:threads]
    os.sched_setaffinity(0, cpus)  # this thread's, so that the pages it touches first are on this node
    read = _native.read_bandwidth(allocate(probe_bytes(machine, node)), threads, cpus)
    operations = _native.int8_throughput(_native.available_isas()[0], threads, cpus)
    return NodeRates(read_gbps=round(read / 1e9, 1), int8_gops=round(operations / 1e9, 1))


if __name__ == "__main__":
    print(take_reading(TypeAdapter(Machine).validate_json(sys.argv[1])).model_dump_json())
