"""What a worker takes on each device besides weights and cache.

Loading adds nothing to it: uploads go through the host's ring straight to their places, no tensor is expanded whole,
and the self-check and the warm-up run in the buffers and scratch.
"""

import functools

from engine.graph.graph import Graph
from engine.graph.ops import Experts, FeedForward, Matmul, Op
from engine.planner.buffers import lay_out_buffers
from engine.planner.cards import Card
from engine.planner.plan import Purpose
from engine.planner.scratch import shared_scratch_bytes, thread_scratch_bytes
from engine.planner.sizing import Sizing
from engine.units import MIB

# Measured: the interpreter with its libraries, and the template's process; and for each token of the vocabulary, the
# tokenizer and the grammars' index of it.
RUNTIME_BYTES, TOKEN_BYTES = 100 * MIB, 1024
PAGE_TABLE_RATIO = 512  # the kernel's 8 bytes for each page of weights, which a cgroup counts
# On the host: torch and CUDA's libraries, each card's context, and the pinned ring that uploads pass through.
CUDA_HOST_BYTES, CONTEXT_HOST_BYTES, RING_BYTES = 1536 * MIB, 128 * MIB, 128 * MIB
# On a card: two tiles of weights in 16 bits, the GEMM's workspace, and attention's partial results.
TILE_BYTES, WORKSPACE_BYTES, PARTIAL_BYTES = 32 * MIB, 32 * MIB, 16 * MIB
STREAMED_EXPERTS = 4  # in each of two buffers: one is filled while the other is used


class Footprint:
    """Remembers what it has worked out, since a search asks for the same few sizes many times."""

    def __init__(self, graph: Graph) -> None:
        self.vocab_size = graph.vocab_size
        self._buffers = functools.cache(lambda tokens, outputs: lay_out_buffers(graph, tokens, outputs).nbytes)
        self._host_scratch = functools.cache(
            lambda tokens, outputs, threads: (
                shared_scratch_bytes(graph, tokens, outputs, threads) + threads * thread_scratch_bytes(graph)
            )
        )
        self._card_token_bytes = max(map(_card_token_bytes, graph.ops))
        experts = (sum(w.nbytes for w in op.weights) // op.count for op in graph.ops if isinstance(op, Experts))
        self._expert_bytes = max(experts, default=0)

    def on_host(self, sizing: Sizing, threads: int, cards: int, weights: int) -> dict[Purpose, int]:
        cuda = CUDA_HOST_BYTES + cards * CONTEXT_HOST_BYTES if cards else 0
        return {
            "buffers": self._buffers(sizing.chunk_size, sizing.max_outputs),
            "scratch": self._host_scratch(sizing.chunk_size, sizing.max_outputs, threads),
            "streaming": RING_BYTES if cards else 0,
            "runtime": RUNTIME_BYTES + TOKEN_BYTES * self.vocab_size + weights // PAGE_TABLE_RATIO + cuda,
        }

    def on_card(self, sizing: Sizing, card: Card) -> dict[Purpose, int]:
        return {
            "buffers": self._buffers(sizing.chunk_size, sizing.max_outputs),
            "scratch": 2 * TILE_BYTES + WORKSPACE_BYTES + PARTIAL_BYTES + sizing.chunk_size * self._card_token_bytes,
            "streaming": 2 * STREAMED_EXPERTS * self._expert_bytes if sizing.streams else 0,
            "runtime": card.reserve,
        }


def _card_token_bytes(op: Op) -> int:
    """A token's inputs to the op's matrices, and its gate and up products, in 16 bits."""
    if isinstance(op, FeedForward):
        return 2 * (op.x.width + 2 * op.up.width * (op.active if isinstance(op, Experts) else 1))
    return 2 * op.x.width if isinstance(op, Matmul) else 0
