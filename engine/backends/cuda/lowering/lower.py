"""Chooses the kernels for each stage."""

from collections.abc import Iterable

from engine.backends.cuda.device import Traits
from engine.backends.cuda.lowering import attention, gemm, matvec, recurrent, rows, stacked
from engine.backends.cuda.lowering.launches import WARP, Work, launch
from engine.backends.cuda.lowering.memory import Memory
from engine.backends.cuda.lowering.scratch import FEW_ROWS
from engine.backends.cuda.lowering.stages import Stage
from engine.backends.cuda.lowering.step import Shape
from engine.backends.cuda.lowering.target import Target
from engine.graph import ops

# Steps of these sizes and of the largest, between them, use every kernel that any step does.
KERNEL_ROWS = (*matvec.TOKEN_COUNTS, FEW_ROWS, FEW_ROWS + 1)


class Lowering:
    """For one pass through a card's ops. Call it in the order in which the work will run, on one stream."""

    def __init__(self, memory: Memory, traits: Traits, shape: Shape) -> None:
        self._target = Target(memory, traits, shape)

    def stage(self, stage: Stage) -> list[Work]:
        """Of experts, this is the share of those in the card's table."""
        work = self._stage(stage)
        # With no query, attention still stores the keys and values.
        return list(work) if isinstance(stage[-1], ops.Attention) else self._unless_empty(stage[-1].out, work)

    def split(self, op: ops.Experts, misses: int) -> list[Work]:
        """Copies the routing to `misses`, with -1 for each expert that is in the card's table."""
        target, count = self._target, self._target.shape.rows(op.out)
        fields = {"misses": misses, "routing": matvec.routing(target, op, target.memory.experts(op))}
        return [launch("route.cu", "split", (count,), WARP, fields)] if count else []

    def accumulate(self, out: ops.Buffer, address: int) -> list[Work]:
        return [rows.accumulate(self._target, out, address)] if self._target.shape.rows(out) else []

    def begin_experts(self, op: ops.Experts) -> list[Work]:
        """Until the last `some_experts`, the scratch is this op's."""
        return self._unless_empty(op.out, stacked.begin_experts(self._target, op))

    def some_experts(self, op: ops.Experts, table: int, experts: range) -> list[Work]:
        return self._unless_empty(op.out, stacked.some_experts(self._target, op, table, experts))

    def _unless_empty(self, out: ops.Buffer, work: Iterable[Work]) -> list[Work]:
        return list(work) if self._target.shape.rows(out) else []

    def _stage(self, stage: Stage) -> Iterable[Work]:
        target, op = self._target, stage[-1]
        count = target.shape.rows(op.out)
        products = matvec if count <= FEW_ROWS else gemm
        match stage:
            case (ops.Add() as adding, ops.Norm() as norm):
                yield from rows.add_and_norm(target, adding, norm)
            case (ops.Matmul(), *_):
                yield from products.matmuls(target, [each for each in stage if isinstance(each, ops.Matmul)])
            case (*before, ops.Attention() | ops.LatentAttention() as attending):
                while before and count > FEW_ROWS:  # the scratch has no room for so many queries
                    yield from self._single(before.pop(0))
                yield from attention.attention(target, attending, before)
            case (ops.Experts() as experts,) if _sorting_pays(experts, count):
                yield from stacked.begin_experts(target, experts)
                yield from stacked.some_experts(target, experts, target.memory.experts(experts), range(experts.count))
            case (ops.FeedForward() as network,):
                yield from products.feed_forward(target, network)
            case _:
                yield from self._single(op)

    def _single(self, op: ops.Op) -> Iterable[Work]:
        target = self._target
        match op:
            case ops.Embed():
                return [rows.embed(target, op)]
            case ops.Select():
                return [rows.select(target, op)]
            case ops.Gather():
                return rows.gather(target, op)
            case ops.Norm():
                return [rows.norm(target, op)]
            case ops.Add():
                return [rows.add(target, op)]
            case ops.Gate():
                return [rows.gate(target, op)]
            case ops.Cap():
                return [rows.cap(target, op)]
            case ops.Angles():
                return rows.angles(target, op)
            case ops.Rope():
                return [attention.rope(target, op)]
            case ops.Route():
                return [rows.route(target, op)]
            case ops.Convolution():
                return [recurrent.convolution(target, op)]
            case ops.DeltaRule():
                return [recurrent.delta_rule(target, op)]
        raise TypeError(f"{type(op).__name__} has no CUDA form")


def _sorting_pays(op: ops.Experts, count: int) -> bool:
    """Once an expert has a few tokens on average, reading it once for them all beats reading it for each."""
    return count > FEW_ROWS or (count > matvec.TOKEN_COUNTS[-1] and count * op.active > 2 * op.count)
