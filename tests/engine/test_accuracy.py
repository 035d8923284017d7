"""The real granite model against llama.cpp and transformers, on eight windows of Python's own manual."""

import argparse
import inspect
from pydoc_data.topics import topics

import numpy as np
import pytest

from engine.backends.step import Segment
from engine.graph.weights import Linear
from engine.measure.perplexity import cut_windows, running_perplexity
from engine.modelfile.model import open_model
from engine.text.tokenizer import Tokenizer
from tests.support import llamacpp, needs
from tests.support.engines import all_logits, load, log_softmax
from tests.support.models import all_transformers_logits, real_gguf

WINDOW, WINDOWS = 512, 8  # rounding flips routes, so fewer windows are too noisy for these bounds
THREADS = llamacpp.THREADS
LOW_BIT = ("IQ2_M", "IQ4_XS", "Q2_K", "Q3_K_M")  # made with an importance matrix, as published ones are


def windows_of(path):
    return cut_windows(Tokenizer(open_model(path).metadata), "\n".join(topics.values()), WINDOW)[:WINDOWS]


def importance(path):
    """The mean square of each matrix's inputs on other text. A down projection's are not kept, so they count alike."""
    backend, plan = load(path, threads=THREADS, outputs=WINDOW)
    tokens = Tokenizer(open_model(path).metadata).encode(inspect.getsource(argparse), add_special=False)[:WINDOW]
    step, found = [Segment(tokens, 0, [range(plan.cache_pages[0])], WINDOW)], {}
    for index, stage in enumerate(backend.stages):
        backend.run_stages(step, index, index + 1)
        for op in stage:
            for role, linear in op.fields_of(Linear).items():
                *stack, _, columns = linear.matrix.shape
                squares = np.ones(columns) if role == "down" else np.square(backend.operands.rows(op.x)).mean(0)
                found[linear.matrix.tensor.name] = np.tile(squares, stack or 1)
    return found


def granite(kind):
    if kind not in LOW_BIT:
        return real_gguf(needs.GRANITE, kind)
    source = real_gguf(needs.GRANITE, "F16")
    path = source.with_name(f"granite-weighted-{kind.lower()}.gguf")
    if not path.exists():
        llamacpp.quantize(source, path.with_suffix(".part"), kind, importance(source))
        path.with_suffix(".part").rename(path)
    return path


def llama_cpp_perplexity(path, windows):
    half = WINDOW // 2
    scores = [
        log_softmax(llamacpp.logits(path, window)[half:-1])[np.arange(half - 1), window[half + 1 :]]
        for window in windows
    ]
    return np.exp(-np.mean(scores))


def assert_perplexity_is_llama_cpps(kind, bound):
    path = granite(kind)
    windows = windows_of(path)
    *_, ours = running_perplexity(*load(path, threads=THREADS), windows)
    theirs = llama_cpp_perplexity(path, windows)
    print(f"{kind}: Moebox {ours.perplexity:.4f}, llama.cpp {theirs:.4f}")
    assert ours.perplexity == pytest.approx(theirs, rel=bound)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "bound"), [("Q8_0", 0.01), ("Q4_K_M", 0.02)])
def test_perplexity(kind, bound):
    assert_perplexity_is_llama_cpps(kind, bound)


@pytest.mark.full
@pytest.mark.parametrize("kind", LOW_BIT)
def test_perplexity_of_low_bit_quants(kind):
    assert_perplexity_is_llama_cpps(kind, 0.03)


@pytest.mark.full
def test_the_top_token_at_f16_is_that_of_transformers():
    path = real_gguf(needs.GRANITE, "F16")
    backend, agreed = load(path, threads=THREADS), []
    windows = windows_of(path)
    for window, expected in zip(
        windows, all_transformers_logits(needs.checkpoint(needs.GRANITE), windows), strict=True
    ):
        agreed.extend(all_logits(*backend, window, decoded=32).argmax(1) == expected.argmax(1))
    print(f"F16: the top token agrees at {sum(agreed)} of {len(agreed)} positions")
    assert np.mean(agreed) >= 0.99
