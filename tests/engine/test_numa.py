"""Arenas and the pool, on pretended NUMA nodes that all have this machine's CPUs."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from engine.backends.cpu import nodes as numa
from engine.backends.cpu.backend import CpuBackend
from engine.backends.cpu.memory import reserve
from engine.backends.cpu.nodes import allocate_striped
from engine.backends.cpu.weights import HostWeights
from engine.backends.step import Segment
from engine.backends.tables import lone_tables
from engine.errors import MoeboxError
from engine.families import build_graph
from engine.graph.ops import Experts
from engine.modelfile.model import open_model
from engine.planner.machine import Node
from engine.planner.plan import NodeThreads
from engine.planner.planner import plan_model
from engine.settings import Settings
from tests.support.engines import MACHINE, PROFILE, all_logits, load, on_nodes, random_tokens
from tests.support.models import tiny_gguf
from tests.support.native import NATIVE, TESTS, build

TOKENS = random_tokens(70)
CPUS = tuple(sorted(os.sched_getaffinity(0)))


@pytest.mark.parametrize("cores", [(1, 1), (2, 1, 1, 3)], ids=["two", "four"])
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_logits_do_not_depend_on_the_nodes_and_come_from_the_arenas_alone(monkeypatch, tmp_path, family, cores):
    path = Path(shutil.copy(tiny_gguf(family), tmp_path))
    expected = all_logits(*load(tiny_gguf(family), cache_type="f32"), TOKENS, decoded=4)
    model, graph, plan = on_nodes(path, cores)
    told = []
    backend = CpuBackend(model, graph, plan, lambda *progress: told.append(progress))
    assert backend.degraded == ()
    assert sum(plan.arena_bytes) >= told[-1][0] == told[-1][1] > 0.9 * sum(plan.arena_bytes)
    monkeypatch.setattr(HostWeights, "require_whole", lambda _: None)  # it would notice the writing below
    with model.paths[0].open("r+b") as file:
        for op in graph.ops:
            for weight in op.weights if isinstance(op, Experts) else ():
                if "bias" not in weight.tensor.name:
                    os.pwrite(file.fileno(), bytes(weight.tensor.nbytes), weight.tensor.offset)
    np.testing.assert_allclose(all_logits(backend, plan, TOKENS, decoded=4), expected, rtol=0, atol=1e-4)


def test_each_node_holds_its_threads_share_of_the_rows_once():
    model, graph, plan = on_nodes(tiny_gguf("granitemoe", "Q8_0"), (1, 3))
    weights = HostWeights(model, graph, plan)
    weights.fetch(graph.tensors, None)
    for weight in (weight for op in graph.ops for weight in op.weights if len(weight.shape) > 1):
        parts, stored = weights.parts(weight), weight.stored(weights)
        assert not any(np.shares_memory(part, stored) for part in parts)
        np.testing.assert_array_equal(np.concatenate(parts, axis=1).reshape(stored.shape), stored)
        assert abs(parts[0].shape[1] - weight.shape[-2] / 4) <= 16


def pretend_room(monkeypatch, folder, free, cached):
    """In KiB, on every real node, as if it had 2,000 in all."""
    sizes = {"MemTotal": 2000, "MemFree": free, "Active(anon)": 500, "Inactive(file)": cached}
    for node in numa.NODES.glob("node[0-9]*"):
        (folder / node.name).mkdir()
        (folder / node.name / "meminfo").write_text("".join(f"Node 0 {k}:   {v} kB\n" for k, v in sizes.items()))
    monkeypatch.setattr(numa, "NODES", folder)


@pytest.mark.parametrize(("free", "cached", "room"), [(100, 256, 256), (60, 30, 0), (1500, 0, 1024)])
def test_no_more_is_bound_to_a_node_than_it_has_room_for_now(monkeypatch, tmp_path, free, cached, room):
    node = on_nodes(tiny_gguf("granitemoe"), (1, 1))[2].nodes[0]
    if not len(numa.bind_here(reserve(mmap.PAGESIZE), node)):
        pytest.skip("this process may not bind memory")
    pretend_room(monkeypatch, tmp_path, free, cached)
    memory = reserve(1 << 20)
    assert len(numa.bind_here(memory, node)) == room << 10
    policies = re.findall(r"^(\w+) (\w+)", Path("/proc/self/numa_maps").read_text(), re.MULTILINE)
    for at in (0, len(memory) - 1):
        _, policy = max((int(start, 16), each) for start, each in policies if int(start, 16) <= memory.ctypes.data + at)
        assert (policy == "bind") == (at < room << 10)


def test_arenas_that_overflow_their_nodes_are_filled_all_the_same(monkeypatch, tmp_path):
    pretend_room(monkeypatch, tmp_path, 164, 0)
    model, graph, plan = on_nodes(tiny_gguf("granitemoe"), (1, 1))
    assert min(plan.arena_bytes) > 64 << 10
    expected = all_logits(*load(tiny_gguf("granitemoe"), cache_type="f32"), TOKENS)
    np.testing.assert_allclose(all_logits(CpuBackend(model, graph, plan), plan, TOKENS), expected, rtol=0, atol=1e-4)


def test_the_plan_shares_rows_by_threads_and_waits_for_the_slowest_node():
    graph = build_graph(open_model(tiny_gguf("granitemoe")))

    def planned(*rates):
        nodes = (Node(f"{8 * i}-{8 * i + 7}", 8, 65536, 65536, read_gbps=rate) for i, rate in enumerate(rates))
        return plan_model(graph, replace(MACHINE, nodes=tuple(nodes)), PROFILE, Settings(context=512))

    uneven, slow = planned(0.1, 0.3), planned(0.1, 0.1)
    assert uneven.arena_bytes == slow.arena_bytes
    assert uneven.decode_tps == slow.decode_tps < planned(0.3, 0.3).decode_tps


def test_a_file_that_is_cut_short_during_the_load_is_named(tmp_path):
    path = tmp_path / "cut.gguf"
    shutil.copy(tiny_gguf("granitemoe"), path)
    model, graph, plan = on_nodes(path, (1, 1))
    weights = HostWeights(model, graph, plan)
    os.truncate(path, model.size_bytes // 2)
    with pytest.raises(MoeboxError, match=r"cut\.gguf was cut short"):
        weights.fetch(graph.tensors, None)


@pytest.mark.parametrize(("family", "barriers"), [("qwen3_moe", 7), ("deepseek_v3", 12), ("qwen3_5_moe_text", 10)])
def test_a_layer_of_decode_has_no_more_barriers_than_the_manual_says(family, barriers):
    model, graph, plan = on_nodes(tiny_gguf(family), (2, 2))
    backend, segment = CpuBackend(model, graph, plan), Segment([1], 400, lone_tables(plan, 401))
    layer_of, counts = dict(zip(graph.ops, graph.op_layers, strict=True)), dict.fromkeys(graph.op_layers, 0)
    for index, stage in enumerate(backend.stages):
        before = backend.barriers
        # Two streams, since a tiny model's heads make one block of queries, which is merged with no barrier.
        backend.run_stages([segment, segment], index, index + 1)
        counts[layer_of[stage[0]]] += backend.barriers - before
    assert max(counts.values()) == barriers


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "nodes", "rounds"), [(3, 1, 3000), (24, 1, 300), (128, 1, 60), (128, 4, 60)])
def test_every_task_runs_once_on_its_own_node_with_no_race(threads, nodes, rounds):
    program = build("pool_rounds", "-O1", "-fsanitize=thread", TESTS / "pool_rounds.cpp", NATIVE / "pool.cpp")
    # ThreadSanitizer cannot start where the kernel randomises addresses widely.
    command = ["setarch", "-R", program, *map(str, (threads, nodes, rounds))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "a task's error reaches the caller\n")


def test_a_striped_cache_is_all_in_memory_at_once():
    nodes = [NodeThreads(node=index, threads=1, cpus=(), allowed_cpus=CPUS) for index in range(3)]
    memory = allocate_striped((13 << 20) + 5, nodes)
    present = (ctypes.c_uint8 * -(-len(memory) // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), present) == 0
    assert all(present)
