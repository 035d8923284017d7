"""Joins runs of ops that share launches."""

from collections import Counter
from collections.abc import Sequence, Set

from engine.backends.cuda.lowering.attention import heads_of
from engine.graph.ops import Add, Buffer, Matmul, Norm, Op, PagedAttention
from engine.layout.constants import DECLARED

Stage = tuple[Op, ...]


def fuse(ops: Sequence[Op], kept: Set[Buffer]) -> list[Stage]:
    """The results of the ops before an attention in its stage are never written, unless they are `kept`."""
    readers = Counter(x for op in ops for x in op.fields_of(Buffer).values())
    private = {op.out: op for op in ops if readers[op.out] == 1 and op.out not in kept}
    stages: list[Stage] = []
    for op in ops:
        stage: Stage = (op,)
        if isinstance(op, PagedAttention) and not op.out.per_output:  # one launch has one count of rows
            fusable = [(each,) for head in heads_of(op, private) for each in (head.norm, head.rope) if each]
            while stages and stages[-1] in fusable:
                stage = stages.pop() + stage
        elif stages and _joins(stages[-1], op):
            stage = stages.pop() + stage
        stages.append(stage)
    return stages


def _joins(stage: Stage, op: Op) -> bool:
    last = stage[-1]
    if isinstance(op, Matmul):
        return isinstance(last, Matmul) and last.x == op.x and len(stage) < DECLARED["kMostProjections"]
    return isinstance(op, Norm) and isinstance(last, Add) and op.x == last.out and op.size == op.x.width
