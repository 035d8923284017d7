"""The ops of a Graph. `engine/backends/reference/ops.py` defines what each one computes.

An op reads the Buffers and weights among its fields and writes `out`, which nothing else writes.
"""

from dataclasses import dataclass
from typing import TypeVar

from engine.modelfile.header import TensorInfo

Weight = TensorInfo
T = TypeVar("T")


@dataclass(frozen=True)
class Buffer:
    """A row of `width` float32 values for each token of a step, or for each token whose logits are wanted."""

    id: int
    width: int
    per_output: bool = False


@dataclass(frozen=True)
class Cache:
    """What one layer keeps of each token: a key and a value for each of `heads`."""

    id: int
    group: int  # layers of a group share a page table
    heads: int
    key_size: int
    value_size: int

    @property
    def token_values(self) -> int:
        return self.heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class Op:
    out: Buffer

    def fields_of(self, kind: type[T]) -> dict[str, T]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind) and name != "out"}


@dataclass(frozen=True)
class Embed(Op):
    table: Weight
    scale: float


@dataclass(frozen=True)
class Select(Op):
    """Keeps the rows whose logits are wanted."""

    x: Buffer


@dataclass(frozen=True)
class Norm(Op):
    """RMS norm over each run of values as long as the weight: the whole row, or each head."""

    x: Buffer
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Matmul(Op):
    x: Buffer
    weight: Weight
    bias: Weight | None
    scale: float


@dataclass(frozen=True)
class Add(Op):
    """x + scale * y"""

    x: Buffer
    y: Buffer
    scale: float


@dataclass(frozen=True)
class Angles(Op):
    """The cosines, then the sines, of each token's position times each frequency. All layers share them."""

    frequencies: tuple[float, ...]
    divisors: Weight | None  # of the frequencies
    magnitude: float


@dataclass(frozen=True)
class Rope(Op):
    """Rotates as many values of each head as there are angles, from `offset` on."""

    x: Buffer
    angles: Buffer
    head_size: int
    offset: int
    interleaved: bool  # pairs are neighbours, rather than one value from each half


@dataclass(frozen=True)
class Attention(Op):
    """Caches `k` and `v`, then attends causally. Consecutive query heads share a cached head."""

    q: Buffer
    k: Buffer
    v: Buffer
    cache: Cache
    scale: float


@dataclass(frozen=True)
class Route(Op):
    """Picks experts from router logits. A row of `out` is the numbers of the chosen experts, then their weights."""

    logits: Buffer


@dataclass(frozen=True)
class FeedForward(Op):
    """down(silu(gate(x)) * up(x))"""

    x: Buffer
    gate: Weight
    up: Weight
    down: Weight
    gate_bias: Weight | None
    up_bias: Weight | None
    down_bias: Weight | None


@dataclass(frozen=True)
class Experts(FeedForward):
    """The weighted sum of the routed feed-forward networks. Every weight has a leading dimension of experts."""

    routing: Buffer

    @property
    def count(self) -> int:
        return self.gate.shape[0]

    @property
    def active(self) -> int:
        return self.routing.width // 2
