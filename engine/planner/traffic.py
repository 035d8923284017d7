"""The bytes that a decode step reads from memory, which set its speed."""

from engine.graph.graph import Graph
from engine.graph.ops import Embed, Experts
from engine.planner.plan import cache_bytes
from engine.settings import CacheType


def decode_bytes(graph: Graph, batch: int, depth: int, cache_type: CacheType) -> float:
    """For `batch` sequences of `depth` tokens, if routing is even. An expert that several choose is read once."""
    total = float(batch * depth * sum(cache_bytes(cache, cache_type) for cache in graph.caches))
    for op in graph.ops:
        if not isinstance(op, Embed):
            share = 1 - (1 - op.active / op.count) ** batch if isinstance(op, Experts) else 1
            total += share * sum(weight.nbytes for weight in op.weights)
    return total
