"""Cuts a row of logits in the order that a request chose. `draw` does the usual order faster."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from engine.backends.step import Logits


def _top_n_sigma(logits: Logits, deviations: float, _: float) -> float:
    return float(logits.max() - deviations * logits.std(dtype=np.float64)) if deviations > 0 else -math.inf


def _top_k(logits: Logits, count: float, _: float) -> float:
    return float(np.partition(logits, -int(count))[-int(count)]) if 0 < count < len(logits) else -math.inf


def _top_p(logits: Logits, share: float, temperature: float) -> float:
    if share >= 1:
        return -math.inf
    weights = np.exp((logits - logits.max()) / temperature)
    mass = weights.sum(dtype=np.float64)
    # The tokens below this weigh less together than what is cut, so they need no sorting.
    head = (weights >= min(1, (1 - share) * mass / len(logits))).nonzero()[0]
    head = head[np.argsort(-logits[head])]
    last = np.cumsum(weights[head], dtype=np.float64).searchsorted(share * mass)
    return float(logits[head[min(last, len(head) - 1)]])


def _min_p(logits: Logits, share: float, temperature: float) -> float:
    return float(logits.max()) + temperature * math.log(share) if share else -math.inf


# Each takes finite logits, its field's value and the temperature so far, and gives the least logit that it keeps.
FLOORS: Mapping[str, Callable[[Logits, float, float], float]] = {
    "top_n_sigma": _top_n_sigma,
    "top_k": _top_k,
    "top_p": _top_p,
    "min_p": _min_p,
}
