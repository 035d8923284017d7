"""Laws of the launches for models of real sizes. No kernel runs."""

import itertools
from dataclasses import replace

import pytest

from engine.backends.cuda.device import Launch
from engine.backends.cuda.lowering.lower import KERNEL_ROWS, Lowering, fuse
from engine.backends.cuda.lowering.step import pack
from engine.backends.step import Segment
from engine.graph import ops
from engine.layout.cuda_scratch import op_bytes, scratch_bytes
from engine.layout.sizing import Sizing
from engine.layout.step import Shape, step_bytes
from engine.units import MIB
from tests.support.gpu.rig import AMPERE, PASCAL, TURING
from tests.support.gpu.streams import MOST_GRID
from tests.support.shapes import QWEN3, QWEN35, R1, shape_graph

H100 = replace(AMPERE, capability=(9, 0), multiprocessors=132, shared_bytes=227 << 10)
every_model = pytest.mark.parametrize("name", [R1, QWEN3, QWEN35])


class Apart:
    """Memory in which nothing overlaps."""

    step, scratch, cache_type = 16, 1 << 40, "f16"

    def buffer(self, buffer):
        return buffer.id + 2 << 40

    def tensor(self, _):
        return 16

    floats = cache = experts = tensor


def work_of(graph, traits, tokens, layers=(None, 0, 3)):
    """A few layers stand for them all."""
    wanted = {*layers, graph.layers - 1} if None in layers else layers
    some = [op for op, layer in zip(graph.ops, graph.op_layers, strict=True) if layer in wanted]
    lowering = Lowering(Apart(), traits, Shape(tokens, min(tokens, 12)))
    return [work for stage in fuse(some, set()) for work in lowering.stage(stage)]


def launches(*arguments):
    return [work for work in work_of(*arguments) if isinstance(work, Launch)]


@every_model
def test_a_few_sizes_of_step_use_every_kernel(name):
    graph = shape_graph(name)
    listed = {each.kernel for tokens in (*KERNEL_ROWS, 512) for each in launches(graph, H100, tokens)}
    assert {
        each.kernel for tokens in (3, 7, 9, 17, 31, 64, 129, 300) for each in launches(graph, H100, tokens)
    } <= listed


@every_model
@pytest.mark.parametrize("traits", [PASCAL, TURING, H100], ids=["pascal", "turing", "hopper"])
def test_launches_are_within_a_cards_limits(name, traits):
    for tokens in (1, 32, 8192):
        for each in launches(shape_graph(name), traits, tokens, (3,)):
            assert all(0 < size <= most for size, most in zip(each.grid, MOST_GRID, strict=False)), each.kernel
            assert each.shared_bytes <= traits.shared_bytes, each.kernel


@pytest.mark.parametrize(("name", "most"), [(QWEN3, 13), (QWEN35, 22), (R1, 25)])
def test_a_layer_of_decode_takes_few_launches_and_its_large_products_fill_the_card(name, most):
    layer = launches(shape_graph(name), H100, 1, (3,))
    assert len(layer) <= most
    assert all(
        each.grid[0] * each.grid[1] >= 132
        for each in layer
        if "gate_up" in each.kernel.name or "down" in each.kernel.name
    )


@every_model
def test_scratch_grows_with_the_rows_and_holds_no_whole_tensor(name):
    graph = shape_graph(name)
    for op in (op for op, layer in zip(graph.ops, graph.op_layers, strict=True) if layer in (None, 0, 3)):
        sizes = [op_bytes(op, rows) for rows in (1, 8, 32, 33, 128, 129, 1024, 4096)]
        assert sizes == sorted(sizes), op
    assert op_bytes(graph.ops[-1], 512) < 48 * MIB < graph.ops[-1].weights[0].nbytes
    assert scratch_bytes(graph, 512, 512) < 160 * MIB


def test_a_kept_buffer_is_not_fused_away():
    graph = shape_graph(QWEN3)
    op = next(op for op in graph.ops if isinstance(op, ops.Attention))
    for kept, length in ((set(), 5), ({op.k}, 1)):
        stages = fuse(graph.ops, kept)
        assert tuple(itertools.chain(*stages)) == graph.ops
        assert len(next(stage for stage in stages if stage[-1] is op)) == length


def test_the_fullest_step_fits_its_bytes_and_a_fuller_one_is_refused():
    graph = shape_graph(QWEN35)
    segments = [Segment([0] * 64, 936, [range(40), [0] * 65])] * 2
    sizing = Sizing(1000, 2000, "f16", max_batch=2, chunk_size=128, max_outputs=2, draft_tokens=0, groups=graph.groups)
    assert pack(segments, Shape(128, 2), graph.groups).nbytes == step_bytes(sizing)
    with pytest.raises(ValueError, match="do not fit"):
        pack(segments, Shape(127, 2), graph.groups)
