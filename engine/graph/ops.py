"""The ops of a Graph. `engine/backends/reference/ops.py` defines what each one computes.

An op reads the Buffers and weights among its fields and writes `out`, which nothing else writes.
"""

import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from engine.graph.weights import Linear, Weight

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
    value_size: int  # 0 in a latent cache

    @property
    def token_values(self) -> int:
        return self.heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class Op:
    out: Buffer

    def fields_of(self, kind: type[T]) -> dict[str, T]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind) and name != "out"}

    @property
    def weights(self) -> list[Weight]:
        return [
            *self.fields_of(Weight).values(),
            *(w for each in self.fields_of(Linear).values() for w in each.weights),
        ]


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
    linear: Linear
    scale: float = 1.0


@dataclass(frozen=True)
class Add(Op):
    """x + scale * y, where a gate also multiplies y by its sigmoid."""

    x: Buffer
    y: Buffer
    scale: float = 1.0
    gate: Buffer | None = None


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
    window: int | None = None  # a token sees this many positions, its own included
    sinks: Weight | None = None  # for each query head, a score that joins the softmax and brings no value


@dataclass(frozen=True)
class LatentAttention(Op):
    """Caches `latent` and `k_rotated`, then attends causally.

    A head's value is its `value` matrix times the latent. Its key is its `key` matrix times the latent, followed by
    `k_rotated`. Where `key_absorbs`, the file holds the transposes of the key matrices.
    """

    q: Buffer
    latent: Buffer
    k_rotated: Buffer
    cache: Cache
    key: Weight
    value: Weight
    key_absorbs: bool
    scale: float

    @property
    def heads(self) -> int:
        return self.value.shape[0]


@dataclass(frozen=True)
class Groups:
    """Experts are chosen only from the `kept` best of `count` groups, ranked by the sum of their best `leaders`."""

    count: int = 1
    kept: int = 1
    leaders: int = 1


@dataclass(frozen=True)
class Route(Op):
    """Picks experts from router logits. A row of `out` is the numbers of the chosen experts, then their weights."""

    logits: Buffer
    scoring: Literal["softmax", "sigmoid"]
    bias: Weight | None  # added to the scores for the choice, but not for the weights
    groups: Groups
    normalise: bool
    scale: float


@dataclass(frozen=True)
class Gating:
    """g * sigmoid(slope * g) * (u + shift), with g capped at the limit, and u within it either way."""

    slope: float
    limit: float
    shift: float


SWIGLU = Gating(slope=1.0, limit=math.inf, shift=0.0)


@dataclass(frozen=True)
class FeedForward(Op):
    """down(gating(gate(x), up(x)))"""

    x: Buffer
    gate: Linear
    up: Linear
    down: Linear
    gating: Gating


@dataclass(frozen=True)
class Experts(FeedForward):
    """The weighted sum of the routed feed-forward networks. Every weight has a leading dimension of experts."""

    routing: Buffer

    @property
    def count(self) -> int:
        return self.gate.matrix.shape[0]

    @property
    def active(self) -> int:
        return self.routing.width // 2
