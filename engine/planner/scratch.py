"""The working memory of the CPU kernels. The native ops take it piece by piece, and check that it is enough."""

from engine.graph.graph import Graph
from engine.graph.ops import Attention, Experts, FeedForward, Matmul, Op, Weight
from engine.modelfile.weight_types import FLOAT_TYPES
from engine.units import MIB, round_up

SPAN_VALUES, SPAN_BYTES = 256, 384  # activations as int8, with their scales and sums
QUERY_BLOCK = 64  # the most queries in one attention task


def thread_scratch_bytes(graph: Graph) -> int:
    """Each thread's own: a tile of weights and its products, or a block of queries and a page of the cache."""
    return MIB + 1024 * max(cache.key_size + cache.value_size for cache in graph.caches)


def shared_scratch_bytes(graph: Graph, max_tokens: int, max_outputs: int, threads: int) -> int:
    """What all threads read during one op."""
    return MIB + max(_op_bytes(op, max_outputs if op.out.per_output else max_tokens, threads) for op in graph.ops)


def _op_bytes(op: Op, rows: int, threads: int) -> int:
    if isinstance(op, Matmul):
        return rows * (_quantised_row(op.x.width) + 16)
    if isinstance(op, FeedForward):
        pairs = rows * (op.active if isinstance(op, Experts) else 1)
        return rows * _quantised_row(op.x.width) + pairs * (_input_row(op.down) + 32)
    if isinstance(op, Attention):  # partial results, where the context is split between threads
        return 4 * threads * QUERY_BLOCK * 4 * (op.cache.value_size + 2)
    return 0


def _quantised_row(width: int) -> int:
    return round_up(width, SPAN_VALUES) // SPAN_VALUES * SPAN_BYTES


def _input_row(weight: Weight) -> int:
    return 4 * weight.shape[-1] if weight.type in FLOAT_TYPES else _quantised_row(weight.shape[-1])
