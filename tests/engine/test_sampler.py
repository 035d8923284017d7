import numpy as np
import pytest
import torch
from transformers.generation import logits_process

from engine.errors import MoeboxError
from engine.scheduler import sampler
from engine.scheduler.sampler import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 3, 300).astype(np.float32)
# One likely token, and a tail that weighs nearly all that the sampler allows for without looking.
HEAVY_TAIL = np.array([0, -1, -2, *np.log(np.linspace(0.8, 0.99, 97) * sampler.TAIL_BOUND / 100)], np.float32)


def draws(sampling, logits=LOGITS, count=50):
    sample = Sampler(sampling).sample
    return [sample(logits) for _ in range(count)]


def transformers_probabilities(sampling, logits):
    scores = torch.tensor(logits)[None]
    for warper in (
        logits_process.TemperatureLogitsWarper(float(sampling.temperature)),
        logits_process.TopKLogitsWarper(sampling.top_k or len(logits)),
        logits_process.TopPLogitsWarper(sampling.top_p),
        logits_process.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    ("logits", "fields"),
    [
        (LOGITS, {}),
        (LOGITS, {"temperature": 0.5}),
        (LOGITS, {"temperature": 2}),
        (LOGITS, {"top_k": 5}),
        (LOGITS, {"top_k": 200, "temperature": 2}),
        (LOGITS, {"top_k": 1000}),
        (LOGITS, {"top_p": 0.8}),
        (LOGITS, {"min_p": 0.1}),
        (LOGITS, {"temperature": 1.5, "top_k": 40, "top_p": 0.7, "min_p": 0.02}),
        (HEAVY_TAIL, {}),
        (HEAVY_TAIL, {"top_p": 0.65}),  # the first token would reach this, were the tail left out of the total
        (HEAVY_TAIL, {"top_p": 0.97}),
        (HEAVY_TAIL, {"min_p": 0.0009}),
    ],
)
def test_draws_follow_the_distribution_of_transformers(logits, fields):
    sampling, count = Sampling(seed=1, **fields), 6000
    expected = count * transformers_probabilities(sampling, logits)
    seen = np.bincount(draws(sampling, logits, count), minlength=len(logits))
    assert not seen[expected == 0].any()
    order = np.argsort(logits)
    assert np.abs(np.cumsum((seen - expected)[order])).max() < 2 * count**0.5  # Kolmogorov-Smirnov, p < 0.001


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(fields):
    assert set(draws(Sampling(**fields))) == {LOGITS.argmax()}


def test_a_seed_repeats_and_zero_is_a_seed():
    runs = [tuple(draws(Sampling(temperature=2, seed=seed))) for seed in (0, 0, 1, -1, None, None)]
    assert runs[0] == runs[1]
    assert len(set(runs)) == 5


def test_tokens_that_tie_at_a_cut_are_all_kept():
    logits = np.array([0, 5, 5, 5, 1], np.float32)
    assert set(draws(Sampling(top_k=2, top_p=0.1, seed=0), logits)) == {1, 2, 3}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(bad, temperature):
    logits = LOGITS.copy()
    logits[123] = bad
    with pytest.raises(MoeboxError, match="NaN or infinite"):
        Sampler(Sampling(temperature)).sample(logits)
