"""The sampler's cost at a large vocabulary, with the CPU's caches as cold as a step leaves them."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from engine.scheduler.sampler import Sampler, Sampling, log_probabilities
from engine.units import MIB

VOCABULARY = 150_000
DRAWS = 40
# The sampling, whether a mask allows nine tokens in ten (as inside a JSON string), and how many alternatives to score.
CASES: dict[str, tuple[Sampling, bool, int | None]] = {
    "greedy": (Sampling(0), False, None),
    "temperature 1": (Sampling(), False, None),
    "top-k 20, top-p 0.95": (Sampling(0.6, 20, 0.95), False, None),
    "top-p 0.9, min-p 0.05": (Sampling(top_p=0.9, min_p=0.05), False, None),
    "penalties and bias": (
        Sampling(0.7, 20, 0.8, presence_penalty=1.5, repetition_penalty=1.05, logit_bias={7: -100}),
        False,
        None,
    ),
    "a schema's mask": (Sampling(0.6, 20, 0.95), True, None),
    "5 logprobs": (Sampling(0.6, 20, 0.95), False, 5),
}


def sampler_seconds() -> Iterator[tuple[str, float]]:
    """The mean of a draw in each case, over rows that run from certain to undecided."""
    random = np.random.default_rng(0)
    rows = random.normal(0, 2, (DRAWS, VOCABULARY)).astype(np.float32)
    for row, lead in zip(rows, np.linspace(12, 30, DRAWS), strict=True):
        row[random.choice(VOCABULARY, 200)] = lead - 2 * np.log(np.arange(1, 201))
    mask = np.packbits(random.random(VOCABULARY) < 0.9)
    weights, logits = np.ones(128 * MIB, np.uint8), rows[0].copy()
    for name, (sampling, masked, alternatives) in CASES.items():
        sampler, seconds = Sampler(sampling, random.integers(VOCABULARY, size=4000).tolist()), []
        for row in rows:
            logits[:] = row
            weights.max()
            began = time.perf_counter()
            token = sampler.sample(logits, mask if masked else None)
            if alternatives is not None:
                log_probabilities(logits, token, alternatives)
            seconds.append(time.perf_counter() - began)
        yield name, statistics.mean(seconds)
