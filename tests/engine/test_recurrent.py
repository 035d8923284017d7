"""Recurrent state in a backend: sizes, slots, checkpoints and rollback."""

import numpy as np
import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.reference.backend import ReferenceBackend
from engine.backends.step import Segment
from engine.convert.conversion import convert
from tests.engine.test_backends import EQUAL, assert_equal_op_by_op, prefill_then_decode
from tests.support import ggufs
from tests.support.engines import ISAS, all_logits, load, random_tokens
from tests.support.models import tiny_checkpoint, tiny_gguf

FAMILY = "qwen3_5_moe_text"
TOKENS = random_tokens(90)
PAGES = [0, 1, 2]


def part(start, end, *slots, tokens=TOKENS):
    return [Segment(tokens[start:end], start, [PAGES, slots], end - start)]


@pytest.fixture(scope="module", params=[CpuBackend, pytest.param(ReferenceBackend, marks=pytest.mark.slow)])
def loaded(request):
    """A backend, and the logits after each of the tokens."""
    backend, plan = load(tiny_gguf(FAMILY), request.param, cache_type="f32")
    return backend, all_logits(backend, plan, TOKENS)


@pytest.mark.parametrize("cut", [1, 2, 40])
def test_a_sequence_resumes_from_the_state_after_any_kept_token(loaded, cut):
    backend, fresh = loaded
    backend.run(part(0, cut, 5, 5))
    kept = {cut + 1: 1, cut + 2: 2, cut + 19: 3, cut + 40: 4}
    targets = [kept.get(end, -1) for end in range(cut + 1, cut + 41)]
    np.testing.assert_allclose(backend.run(part(cut, cut + 40, 5, *targets)), fresh[cut : cut + 40], **EQUAL)
    for start, slot in [(cut, 5), *kept.items()] * 2:  # twice, since reading a slot leaves it as it was
        np.testing.assert_allclose(backend.run(part(start, 90, slot, 0)), fresh[start:], **EQUAL)


def test_rejected_drafts_leave_no_trace(loaded):
    backend, fresh = loaded
    backend.run(part(0, 30, 0, 0))
    backend.run(part(30, 34, 0, 1, 2, 3, 0, tokens=[*TOKENS[:32], 7, 8]))
    np.testing.assert_allclose(backend.run(part(32, 40, 2, 2)), fresh[32:40], **EQUAL)


@pytest.mark.parametrize("isa", ISAS)
def test_a_slot_that_held_nan_does_not_harm_its_next_owner(tmp_path, isa):
    table, _ = ggufs.read(tiny_gguf(FAMILY))[1]["token_embd.weight"]
    table[1] = np.nan
    backend = load(
        ggufs.edited(tiny_gguf(FAMILY), tmp_path / "nan.gguf", tensors={"token_embd.weight": table}), isa=isa
    )
    fresh = all_logits(*backend, TOKENS[:3], decoded=2)
    assert np.isnan(all_logits(*backend, [1] * 20)).all()
    np.testing.assert_array_equal(all_logits(*backend, TOKENS[:3], decoded=2), fresh)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ((0,), "a source and a target"),
        ((-1, 0), "a source and a target"),
        ((0, 1, -1), "a source and a target"),
        ((0, 1, 2, 3), "a target a token"),
        ((0, -2, 0), "outside its pool"),
        ((0, 1000), "outside its pool"),
    ],
)
def test_slots_outside_the_plan_are_refused(slots, message):
    with pytest.raises(ValueError, match=message):
        load(tiny_gguf(FAMILY))[0].run(part(0, 2, *slots))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "key_heads", "heads", "key_size", "value_size", "taps"),
    [
        ("qwen3_next", 1, 1, 1, 1, 2),
        ("qwen3_next", 2, 6, 7, 45, 16),
        (FAMILY, 3, 6, 21, 70, 3),
        (FAMILY, 16, 32, 128, 128, 4),
    ],
)
def test_the_delta_rule_takes_any_sizes_on_any_number_of_threads(
    tmp_path, family, key_heads, heads, key_size, value_size, taps
):
    config = {"linear_num_key_heads": key_heads, "linear_num_value_heads": heads, "linear_conv_kernel_dim": taps}
    config |= {"linear_key_head_dim": key_size, "linear_value_head_dim": value_size, "hidden_size": 24}
    convert(tiny_checkpoint(tmp_path / "checkpoint", family, **config), tmp_path / "model.gguf", "F32")
    for isa in ISAS:
        for threads in (1, 5, 40):  # many threads cut each head into parts
            assert_equal_op_by_op(tmp_path / "model.gguf", prefill_then_decode(), isa=isa, threads=threads)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [-1e4, -1e-6], ids=["forgets at once", "never forgets"])
def test_chunks_stay_exact_at_the_extremes_of_decay(tmp_path, rate):
    tensors = {f"blk.{layer}.ssm_a": np.full(4, rate, np.float32) for layer in (0, 2)}
    path = ggufs.edited(tiny_gguf(FAMILY), tmp_path / "model.gguf", tensors=tensors)
    repeated = [Segment([9] * 200, 0, [list(range(7))])]  # equal keys correct each other the most
    assert_equal_op_by_op(path, [repeated])
