"""Picks a token from a row of logits: exactly, with no sort, and seldom weighing the whole vocabulary.

A token's weight is its probability over that of the likeliest. The head is the tokens that weigh enough to matter, and
all the others together are known to weigh under TAIL_BOUND. They are weighed only for a draw that this cannot settle.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.backends.step import Logits
from engine.errors import MoeboxError

COLDEST = 1e-5  # a lower temperature is greedy, so that dividing by it cannot overflow
TAIL_BOUND = 0.1

Weights = NDArray[np.float32]


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, as transformers does. Tokens that tie at a cut are all kept."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0  # taken from the logit of each token that is in the reply
    frequency_penalty: float = 0.0  # the same, once for each time that it is there
    repetition_penalty: float = 1.0  # above 0; shrinks the logit of each token in the prompt or the reply
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by token, which the caller has checked


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own natural log-probabilities, before any penalty, bias, constraint, temperature or cut."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), the likeliest first


class Constraint(Protocol):
    """Which tokens may come next in one reply. It is called on the generator's thread, and may raise MoeboxError."""

    def allowed(self) -> NDArray[np.uint8] | None:
        """Token t is allowed if bit t % 8 of byte t // 8 is set. None allows them all."""
        ...

    def accept(self, token: int) -> None:
        """Takes each token but an end token."""
        ...


class Sampler:
    """One request's sampler. It has its own random numbers, so its neighbours in a batch cannot change its draws."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._greedy = sampling.temperature < COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        # Random would take a negative seed for its absolute value.
        self._uniform = random.Random(None if sampling.seed is None else sampling.seed % 2**64).random

    def sample(self, logits: Logits) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        peak = logits.item(best)
        if not math.isfinite(peak - logits.item(logits.argmin())):
            raise MoeboxError(
                "the model produced NaN or infinite logits",
                "its weights may be damaged, so download or convert it again, or try another quantisation",
            )
        return best if self._greedy else self._draw(_Row(logits, peak, self._sampling))

    def _draw(self, row: "_Row") -> int:
        tokens, weights = row.head, row.head_weights
        if row.is_share(row.head_mass, self._uniform()):
            drawn = self._spin(row.head_sums)
        else:
            tokens, weights = np.arange(len(row.weights)), row.weights
            drawn = self._spin(_running_sums(row.tail_weights))
        # Top-p and min-p by rejection: a token that they cut takes every lighter one with it.
        top_p, min_p = self._sampling.top_p, self._sampling.min_p
        while (top_p < 1 or min_p) and (weight := weights.item(drawn)) < 1:
            heavier = (weights > weight).nonzero()[0]
            sums = _running_sums(weights[heavier])
            if weight >= min_p and not row.is_share(sums.item(-1), top_p):
                break
            tokens, weights, drawn = tokens[heavier], weights[heavier], self._spin(sums)
        return int(tokens[drawn])

    def _spin(self, sums: NDArray[np.float64]) -> int:
        return int(sums.searchsorted(self._uniform() * sums.item(-1), "right"))


class _Row:
    """The distribution after temperature and top-k."""

    def __init__(self, logits: Logits, peak: float, sampling: Sampling) -> None:
        self._logits, self._peak, self._temperature = logits, peak, sampling.temperature
        self._has_tail = not 0 < sampling.top_k < len(logits)
        if self._has_tail:
            self.head = (logits >= peak + sampling.temperature * math.log(TAIL_BOUND / len(logits))).nonzero()[0]
        else:
            self.head = _top(logits, sampling.top_k)
        self.head_weights = self._weigh(logits[self.head])
        self.head_sums = _running_sums(self.head_weights)
        self.head_mass: float = self.head_sums.item(-1)

    def is_share(self, mass: float, share: float) -> bool:
        """Whether `mass` is at least `share` of the whole row's."""
        if mass < share * self.head_mass:
            return False
        if not self._has_tail or mass >= share * (self.head_mass + TAIL_BOUND):
            return True
        return mass >= share * (self.head_mass + float(self.tail_weights.sum()))

    @cached_property
    def weights(self) -> Weights:
        return self._weigh(self._logits)

    @cached_property
    def tail_weights(self) -> Weights:
        weights = self.weights.copy()
        weights[self.head] = 0
        return weights

    def _weigh(self, logits: Logits) -> Weights:
        weights = logits - self._peak
        if self._temperature != 1:
            weights /= self._temperature
        np.exp(weights, out=weights)
        return weights


def _top(logits: Logits, k: int) -> NDArray[np.intp]:
    """The k-th largest of a few of the logits is a floor that rules out most of the row in one comparison."""
    few = logits[:: min(32, len(logits) // k)]
    tokens = (logits >= np.partition(few, -k)[-k]).nonzero()[0]
    kept = logits[tokens]
    top: NDArray[np.intp] = tokens[kept >= np.partition(kept, -k)[-k]]
    return top


def _running_sums(weights: Weights) -> NDArray[np.float64]:
    return np.add.accumulate(weights, dtype=np.float64)
