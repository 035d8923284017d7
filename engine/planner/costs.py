"""What each op of a Graph holds, reads and computes, whichever device runs it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from gguf import GGMLQuantizationType

from engine.graph.caches import Cache, Recurrence
from engine.graph.graph import Graph
from engine.graph.ops import Embed, Experts, FeedForward, Op, PagedAttention

# Billions of weights a second that one AVX2 core decodes and multiplies by one token, from its own cache.
# Types that look their values up in a grid are bound by this, and not by memory.
USUAL_PACE = 24.0
PACES = {
    GGMLQuantizationType[name]: pace
    for name, pace in {
        "F32": 10.0, "F16": 19.0, "BF16": 16.5, "Q4_0": 27.0, "Q5_0": 17.5, "Q5_1": 15.0, "Q2_K": 27.0, "Q3_K": 20.0,
        "Q4_K": 28.0, "Q6_K": 22.0, "IQ1_S": 15.5, "IQ1_M": 12.0, "IQ2_XXS": 12.5, "IQ2_XS": 12.0, "IQ2_S": 12.0,
        "IQ3_XXS": 9.0, "IQ3_S": 9.5, "IQ4_NL": 20.0, "IQ4_XS": 20.0, "TQ1_0": 18.0, "TQ2_0": 36.0, "NVFP4": 17.5,
    }.items()
}  # fmt: skip


@dataclass(frozen=True)
class OpCost:
    block: int | None  # its layer, or the head after them: a card takes whole blocks. None stays on the host.
    tensors: Mapping[str, int]  # the bytes of each that it needs, whole
    read_bytes: int  # for a step that uses all its weights
    weights: int  # how many those are
    core_seconds: float  # what one AVX2 core takes to decode them
    experts: int  # 0 unless it is the routed experts
    token_share: float  # of its weights, that one token uses
    beside_experts: bool  # a shared expert, which does not wait for the routed ones
    per_output: bool
    kept: Cache | Recurrence | None
    window: float  # the most positions that a token attends to
    decode_ops: int  # on what it keeps, as `Op.operations` counts them
    prefill_ops: int

    @property
    def held_bytes(self) -> int:
        return sum(self.tensors.values())

    def touched(self, tokens: int) -> float:
        """The share of its weights that so many tokens read, if routing is even."""
        return 1 - (1 - self.token_share) ** tokens

    @cached_property
    def work(self) -> str:
        """The same for ops that take the same time, as those of like layers do."""
        return repr(replace(self, block=None, tensors={}, kept=self.kept and replace(self.kept, id=0)))


def list_costs(graph: Graph) -> tuple[OpCost, ...]:
    placed = list(zip(graph.ops, graph.op_layers, strict=True))
    routed_layers = {layer for op, layer in placed if isinstance(op, Experts)}
    head_tensors = {weight.tensor.name for weight in next(op for op in reversed(graph.ops) if op.weights).weights}
    costs, ends_block = [], 0
    for op, layer in placed:
        if layer is not None:
            ends_block = graph.layers
        block: int | None = ends_block if layer is None else layer
        if isinstance(op, Embed):
            # A token reads one row, so the table is not worth VRAM, unless it is there already as the head's matrix.
            block = graph.layers if op.table.tensor.name in head_tensors else None
        costs.append(_cost(op, block, layer in routed_layers))
    return tuple(costs)


def _cost(op: Op, block: int | None, in_routed_layer: bool) -> OpCost:
    weights = op.weights
    read = [] if isinstance(op, Embed) else weights
    counts = [(weight.type, math.prod(weight.shape)) for weight in read]
    return OpCost(
        block=block,
        tensors={weight.tensor.name: weight.tensor.nbytes for weight in weights},
        read_bytes=sum(weight.nbytes for weight in read),
        weights=sum(count for _, count in counts),
        core_seconds=sum(count / PACES.get(kind, USUAL_PACE) for kind, count in counts) / 1e9,
        experts=op.count if isinstance(op, Experts) else 0,
        token_share=op.active / op.count if isinstance(op, Experts) else 1.0,
        beside_experts=in_routed_layer and type(op) is FeedForward,
        per_output=op.out.per_output,
        kept=op.kept,
        window=op.window if isinstance(op, PagedAttention) and op.window else math.inf,
        decode_ops=op.operations(decoding=True),
        prefill_ops=op.operations(decoding=False),
    )
