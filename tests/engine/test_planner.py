"""The planner, on described machines."""

import itertools
from dataclasses import replace

import pytest

from engine.backends.cpu import _native, backend, memory, nodes
from engine.errors import MoeboxError
from engine.families import build_graph
from engine.graph.ops import Buffer
from engine.layout.buffers import lay_out_buffers
from engine.modelfile.model import open_model
from engine.planner.machine import Limits, Node, Profile
from engine.planner.plan import Plan
from engine.planner.planner import plan_model
from engine.settings import Settings, parse_settings
from engine.units import parse_size
from tests.support.engines import MACHINE, PROFILE, planned
from tests.support.models import tiny_gguf


@pytest.fixture(scope="module")
def graph():
    return replace(build_graph(open_model(tiny_gguf("granitemoe"))), context_length=1 << 20)


def plan(graph, machine=MACHINE, **settings):
    return plan_model(graph, machine, PROFILE, Settings(**settings))


def with_memory(mib):
    return replace(MACHINE, limits=Limits(memory_mib=mib))


def test_a_plan_survives_json(graph):
    made = plan(graph)
    assert Plan.model_validate_json(made.model_dump_json()) == made
    assert (made.fits, made.context, made.cache_tokens, len(made.op_devices)) == (True, 32768, 32768, len(graph.ops))


def test_threads_go_one_to_a_core_on_the_nodes_that_have_cores(graph):
    nodes = (Node("0-3,8-11", 4, 9999, 9999), Node("", 0, 9999, 9999), Node("4-7", 2, 0, 0, core_cpus="4,6"))
    made = plan(graph, replace(MACHINE, nodes=nodes))
    assert [(node.node, node.threads, node.cpus) for node in made.nodes] == [(0, 4, (0, 1, 2, 3)), (2, 2, (4, 6))]


@pytest.mark.parametrize(("quota", "threads"), [(4.0, 4), (2.5, 2), (0.5, 1)])
def test_a_cpu_quota_sets_the_threads_and_is_named(graph, quota, threads):
    made = plan(graph, replace(MACHINE, limits=Limits(cpus=quota)))
    assert (made.threads, made.cpus) == (threads, [])
    assert f"cgroup allows {quota:g} CPUs" in " ".join(made.reasons)


def test_too_many_threads_are_obeyed_with_a_warning(graph):
    made = plan(graph, threads=124)
    assert made.threads == 124
    assert "slower than 64" in made.warnings[0]


def test_the_context_shrinks_to_fit_unless_it_was_set(graph):
    machine = with_memory(plan(graph).host_mib - 10)
    assert plan(graph, machine).fits
    assert plan(graph, machine).context < 32768

    refused = plan(graph, machine, context=32768)
    with pytest.raises(
        MoeboxError, match=r"needs .* MiB of memory and .* MiB is available, .* short: lower --context to \d+"
    ):
        refused.require_fit()
    assert plan(graph, machine, context=int(refused.refusal.remedy.split()[3].rstrip(","))).fits


def test_a_small_cache_says_that_it_limits_the_context(graph):
    assert "also limits each request" in plan(graph, cache_tokens=64).warnings[0]
    assert plan(graph, cache_tokens=64, context=64).warnings == plan(graph, cache_tokens=4096).warnings == ()


def test_more_memory_never_turns_a_fit_into_a_refusal(graph):
    plans = {mib: plan(graph, with_memory(mib)) for mib in range(120, 270, 3)}
    fits = [each.fits for each in plans.values()]
    assert fits == sorted(fits)
    assert set(fits) == {False, True}
    assert all(each.host_mib <= mib for mib, each in plans.items() if each.fits)
    assert "no smaller quant" in plans[120].refusal.remedy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context": 4096, "cache_tokens": 1024}, "raise --cache-tokens to 4096"),
        ({"max_batch": 8, "chunk_size": 4}, "raise --chunk-size to 8"),
        ({"isa": "avx2"}, "cannot run the avx2 kernels: use --isa portable"),
        ({"threads": 0}, "threads cannot be 0: .* or be left out"),
        ({"context": "32k"}, "digits alone, as in 32768"),
        ({"top_p": "0,7"}, "digits alone, as in 0.7"),
        ({"ram_limit": "16"}, "ram_limit cannot be '16': it should be a size with its unit"),
        ({"gpus": "0;1"}, "a list of indexes or UUIDs"),
        ({"gpus": 0}, "has no GPU 0: leave out --gpus"),
        ({"contxt": 1}, "did you mean context"),
    ],
)
def test_settings_that_cannot_hold_are_explained(graph, settings, message):
    with pytest.raises(MoeboxError, match=message):
        plan_model(graph, MACHINE, Profile("old", ("portable",)), parse_settings(settings))


@pytest.mark.parametrize(
    ("text", "size"), [("16GiB", 16 << 30), ("16GB", 16 * 10**9), ("16g", 16 << 30), (" 1.5 mib", 3 << 19)]
)
def test_a_size_is_read_in_its_own_unit(text, size):
    assert parse_size(text) == size


def test_buffers_in_use_together_never_overlap(graph):
    layout = lay_out_buffers(graph, 7, 3)
    size = {op.out: 4 * op.out.width * (3 if op.out.per_output else 7) for op in graph.ops}
    for index, op in enumerate(graph.ops):
        wanted = {x for later in graph.ops[index:] for x in later.fields_of(Buffer).values()}
        live = {op.out} | wanted & {earlier.out for earlier in graph.ops[:index]}
        spans = sorted((layout.offsets[x], layout.offsets[x] + size[x]) for x in live)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
        assert spans[-1][1] <= layout.nbytes
    assert layout.nbytes < sum(size.values()) / 3


def test_the_backend_allocates_what_the_plan_lists(monkeypatch):
    model, graph, made = planned(tiny_gguf("granitemoe", "Q8_0"))
    sizes, reserve = [], memory.reserve
    monkeypatch.setattr(backend, "trusted_kernels", lambda isa, *_: (_native.Kernels(isa), []))  # it frees its own
    for module in (backend, memory, nodes):
        monkeypatch.setattr(module, "reserve", lambda size: sizes.append(size) or reserve(size))
    backend.CpuBackend(model, graph, made)
    assert sum(sizes) == sum(each.bytes for each in made.allocations if each.purpose in ("cache", "buffers", "scratch"))
