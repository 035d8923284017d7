"""Each family as a small random model, against transformers and against llama.cpp."""

import numpy as np
import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.reference.backend import ReferenceBackend
from engine.convert import convert
from tests.support import llamacpp
from tests.support.engines import ISAS, all_logits, load, mean_kl, random_tokens
from tests.support.models import FAMILIES, tiny_checkpoint, tiny_gguf, transformers_logits

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}, "head_dim": 40}),
]


@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_prefill_and_decode_equal_transformers(tmp_path, family, config):
    folder, path, tokens = tiny_checkpoint(tmp_path / "hf", family, **config), tmp_path / "a.gguf", random_tokens(100)
    convert(folder, path, "F32")
    expected = transformers_logits(folder, tokens)
    for backend, isa in [(ReferenceBackend, None), *((CpuBackend, isa) for isa in ISAS)]:
        found = all_logits(*load(path, backend, isa=isa, cache_type="f32"), tokens, decoded=10)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_a_quantised_file_agrees_with_llama_cpp(family, kind):
    """Both engines round activations. Moebox must be no further than llama.cpp from the unrounded result."""
    path, tokens = tiny_gguf(family, kind), random_tokens(200)
    exact = all_logits(*load(path, ReferenceBackend, cache_type="f32"), tokens)
    theirs, ours = llamacpp.logits(path, tokens), all_logits(*load(path), tokens, decoded=50)
    assert mean_kl(exact, theirs) < 0.01
    assert mean_kl(exact, ours) < 1.5 * mean_kl(exact, theirs)
