"""Picks a token from a row of logits, in a few passes over the row and with no sort."""

import math
import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.backends.step import Logits
from engine.errors import MoeboxError

COLDEST = 1e-5  # a lower temperature is greedy, which spares its reciprocal from overflow
BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, as transformers does. Tokens that tie at a cut are all kept."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None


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
        if self._greedy:
            return best
        top_k = self._sampling.top_k
        if not 0 < top_k < len(logits):
            return self._choose(logits, peak)
        kept = (logits >= np.partition(logits, -top_k)[-top_k]).nonzero()[0]
        return int(kept[self._choose(logits[kept], peak)])

    def _choose(self, logits: Logits, peak: float) -> int:
        sampling = self._sampling
        weights = logits - peak
        if sampling.temperature != 1:
            weights *= 1 / sampling.temperature
        np.exp(weights, out=weights)
        nucleus = sampling.top_p * float(weights.sum()) if sampling.top_p < 1 else None
        if sampling.min_p:
            weights *= weights >= sampling.min_p  # the likeliest token weighs 1
        return self._draw(weights) if nucleus is None else self._draw_within(weights, nucleus)

    def _draw_within(self, weights: NDArray[np.float32], nucleus: float) -> int:
        """Top-p by rejection. A token is in the nucleus if the heavier ones weigh less than it in all.

        Where a draw is outside, so is every lighter token, and the next draw is among the heavier ones alone.
        """
        drawn = self._draw(weights)
        heavier = (weights > weights[drawn]).nonzero()[0]
        weights = weights[heavier]
        return drawn if float(weights.sum()) < nucleus else int(heavier[self._draw_within(weights, nucleus)])

    def _draw(self, weights: NDArray[np.float32]) -> int:
        """Draws a block and then a token in it: a running sum of the whole row would cost more than all the rest."""
        start = BLOCK * self._spin(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
        return start + self._spin(weights[start : start + BLOCK])

    def _spin(self, weights: NDArray[np.float32]) -> int:
        sums = np.add.accumulate(weights, dtype=np.float64)
        return int(sums.searchsorted(self._uniform() * sums.item(-1), "right"))
