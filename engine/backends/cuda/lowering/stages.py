"""Joins runs of ops that share launches."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from engine.graph.ops import Add, Attention, Buffer, LatentAttention, Matmul, Norm, Op, Rope

Stage = tuple[Op, ...]
MOST_PROJECTIONS = 4  # in one launch


@dataclass(frozen=True)
class Head:
    """One of attention's inputs, as what is done to each head of `x`."""

    x: Buffer
    size: int
    norm: Norm | None = None
    rope: Rope | None = None


def fuse(ops: Sequence[Op], kept: Set[Buffer]) -> list[Stage]:
    """The results of the ops before an attention in its stage are never written, unless they are `kept`."""
    readers = Counter(x for op in ops for x in op.fields_of(Buffer).values())
    private = {op.out: op for op in ops if readers[op.out] == 1 and op.out not in kept}
    stages: list[Stage] = []
    for op in ops:
        stage: Stage = (op,)
        if isinstance(op, Attention | LatentAttention) and not op.out.per_output:  # one launch has one count of rows
            fusable = [(each,) for head in heads_of(op, private) for each in (head.norm, head.rope) if each]
            while stages and stages[-1] in fusable:
                stage = stages.pop() + stage
        elif stages and _joins(stages[-1], op):
            stage = stages.pop() + stage
        stages.append(stage)
    return stages


def heads_of(op: Attention | LatentAttention, makers: Mapping[Buffer, Op]) -> tuple[Head, Head, Head]:
    """Its three inputs in order, traced back through the ops in `makers` as far as one kernel can go."""

    def trace(x: Buffer, size: int, *, norms: bool = True, ropes: bool = True) -> Head:
        rope = makers.get(x)
        rope = rope if ropes and isinstance(rope, Rope) and rope.head_size == size else None
        x = rope.x if rope else x
        norm = makers.get(x)
        norm = norm if norms and isinstance(norm, Norm) and norm.size == size else None
        return Head(norm.x if norm else x, size, norm, rope)

    if isinstance(op, Attention):
        return trace(op.q, op.cache.key_size), trace(op.k, op.cache.key_size), trace(op.v, op.cache.value_size)
    return (
        trace(op.q, op.q.width // op.heads),
        trace(op.latent, op.latent.width, ropes=False),
        trace(op.k_rotated, op.k_rotated.width, norms=False),
    )


def _joins(stage: Stage, op: Op) -> bool:
    last = stage[-1]
    if isinstance(op, Matmul):
        return isinstance(last, Matmul) and last.x == op.x and len(stage) < MOST_PROJECTIONS
    return isinstance(op, Norm) and isinstance(last, Add) and op.x == last.out and op.size == op.x.width
