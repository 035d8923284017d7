"""The real granite model against llama.cpp and transformers, on eight windows of Python's own manual."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from engine.measure.perplexity import cut_windows, running_perplexity
from engine.modelfile.model import open_model
from engine.text.tokenizer import Tokenizer
from tests.support import llamacpp, needs
from tests.support.engines import all_logits, load, log_softmax
from tests.support.models import real_gguf, transformers_logits

WINDOW, WINDOWS = 512, 8  # rounding flips routes, so fewer windows are too noisy for these bounds
THREADS = llamacpp.THREADS


def windows_of(path):
    return cut_windows(Tokenizer(open_model(path).metadata), "\n".join(topics.values()), WINDOW)[:WINDOWS]


def llama_cpp_perplexity(path, windows):
    half = WINDOW // 2
    scores = [
        log_softmax(llamacpp.logits(path, window)[half:-1])[np.arange(half - 1), window[half + 1 :]]
        for window in windows
    ]
    return np.exp(-np.mean(scores))


@pytest.mark.parametrize(("kind", "bound"), [pytest.param("Q8_0", 0.01, marks=pytest.mark.full), ("Q4_K_M", 0.02)])
def test_perplexity_is_llama_cpps(kind, bound):
    path = real_gguf(needs.GRANITE, kind)
    windows = windows_of(path)
    *_, ours = running_perplexity(*load(path, threads=THREADS), windows)
    theirs = llama_cpp_perplexity(path, windows)
    print(f"{kind}: Moebox {ours.perplexity:.4f}, llama.cpp {theirs:.4f}")
    assert ours.perplexity == pytest.approx(theirs, rel=bound)


@pytest.mark.parametrize("count", [1, pytest.param(WINDOWS, marks=pytest.mark.full)])
def test_the_top_token_at_f16_is_that_of_transformers(count):
    path = real_gguf(needs.GRANITE, "F16")
    backend, agreed = load(path, threads=THREADS), []
    for window in windows_of(path)[:count]:
        expected = transformers_logits(needs.checkpoint(needs.GRANITE), window).argmax(1)
        agreed.extend(all_logits(*backend, window, decoded=32).argmax(1) == expected)
    print(f"F16: the top token agrees at {sum(agreed)} of {len(agreed)} positions")
    assert np.mean(agreed) >= 0.99
