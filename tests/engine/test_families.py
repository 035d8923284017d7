"""Each family as a small random model, against transformers and against llama.cpp."""

import contextlib
import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.reference.backend import ReferenceBackend
from engine.convert.conversion import convert
from engine.families.gpt_oss import GATING
from engine.graph.ops import SWIGLU, Attention, DeltaRule, Experts, FeedForward, Groups, Rope, Route
from engine.modelfile.model import open_model
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from tests.support import ggufs, llamacpp
from tests.support.engines import ISAS, all_logits, log_softmax, planned, random_tokens
from tests.support.models import (
    FAMILIES,
    MOST_FAMILIES,
    YARN,
    edit_json,
    tiny_checkpoint,
    tiny_gguf,
    transformers_logits,
)
from tests.support.telechat import BOT, END, USER, telechat_checkpoint, telechat_logits

TOKENS = random_tokens(100)  # past every tiny model's window, and its YaRN's original context
EQUAL = 1e-4
TABLED = 5e-3  # llama.cpp looks GELU up in a table of 16-bit numbers
# Both engines round activations, each in its own way. Over all families and types the median gap measures
# 0.010 to 0.085, and with a fault 0.35 to 0.92. `pytest -s` prints both.
ALIKE = 0.1


def run(path, backend=CpuBackend, fault=None, **settings):
    """The logits of a prefill and then of ten decode steps, after `fault` has had its way with each op."""
    model, graph, plan = planned(path, **settings)
    if fault:
        graph = replace(graph, ops=tuple(fault(op, graph) for op in graph.ops))
    return all_logits(backend(model, graph, plan), plan, TOKENS, decoded=10)


def worst_gap(path, expected, **options):
    return np.abs(run(path, cache_type="f32", **options) - expected).max()


def median_gap(found, expected):
    """Of each position's mean gap in log-probability. Rounding flips some routes, and a median passes over those."""
    return float(np.median(np.abs(log_softmax(found) - log_softmax(expected)).mean(1)))


def assert_equal_on_every_backend(path, expected):
    assert worst_gap(path, expected, backend=ReferenceBackend) < EQUAL
    for isa in ISAS:
        assert worst_gap(path, expected, isa=isa) < EQUAL, isa


def converted(tmp_path, family, **config):
    folder, path = tiny_checkpoint(tmp_path / "checkpoint", family, **config), tmp_path / "model.gguf"
    convert(folder, path, "F32")
    return path, transformers_logits(folder, TOKENS)


@functools.cache
def oracle(family):
    with tempfile.TemporaryDirectory() as folder:
        if family == "telechat":
            return telechat_logits(*telechat_checkpoint(Path(folder, "checkpoint")), TOKENS)
        return transformers_logits(tiny_checkpoint(folder, family), TOKENS)


@functools.cache
def peer(path):
    return llamacpp.logits(path, TOKENS)


@pytest.fixture(scope="module")
def gguf_of(tmp_path_factory):
    """A family's file in F32, or as llama.cpp's quantiser makes it from that."""
    folder = tmp_path_factory.mktemp("families")

    @functools.cache
    def make(family, kind="F32"):
        path = folder / f"{family}-{kind}.gguf"
        if kind != "F32":
            llamacpp.quantize(make(family), path, kind)
        elif family == "telechat":
            telechat_checkpoint(folder / family)
            convert(folder / family, path, kind)
        else:
            return tiny_gguf(family)
        return path

    return make


every_family = pytest.mark.parametrize("family", [*MOST_FAMILIES, "telechat"])


@pytest.mark.parametrize("family", [*FAMILIES, "telechat"])
def test_prefill_and_decode_equal_the_oracle(gguf_of, family):
    assert_equal_on_every_backend(gguf_of(family), oracle(family))


@every_family
def test_llama_cpp_reads_the_file_as_the_same_model(gguf_of, family):
    assert np.abs(peer(gguf_of(family)) - oracle(family)).max() < (TABLED if "gemma4" in family else EQUAL)


@every_family
@pytest.mark.parametrize(
    "kind", ["Q8_0", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("Q4_K_M", "IQ4_XS", "MXFP4_MOE"))]
)
def test_a_quantised_file_agrees_with_llama_cpp(gguf_of, family, kind):
    path = gguf_of(family, kind)
    gap = median_gap(run(path), peer(path))
    print(f"{family} {kind}: {gap:.4f}")
    assert gap < ALIKE


def wrong_rope_layout(op, _):
    return replace(op, interleaved=not op.interleaved) if isinstance(op, Rope) else op


def gate_and_up_swapped(op, graph):
    """In the routed experts alone, where there are any: they are the easier to miss."""
    return replace(op, gate=op.up, up=op.gate) if isinstance(op, Experts if graph.experts else FeedForward) else op


@every_family
@pytest.mark.parametrize("fault", [wrong_rope_layout, gate_and_up_swapped])
def test_a_fault_fails_both_comparisons(gguf_of, family, fault):
    assert worst_gap(gguf_of(family), oracle(family), fault=fault) > 1000 * EQUAL
    path = gguf_of(family, "Q8_0")
    gap = median_gap(run(path, fault=fault), peer(path))
    print(f"{family} {fault.__name__}: {gap:.4f}")
    assert gap > 3 * ALIKE


@pytest.mark.parametrize(
    ("family", "kind", "without"),
    [
        *((family, Route, {"groups": Groups(1, 1, 1)}) for family in ("deepseek_v3", "glm4_moe")),
        *((family, Route, {"bias": None}) for family in ("deepseek_v3", "glm4_moe")),
        ("gpt_oss", Attention, {"window": None}),
        ("gpt_oss", Attention, {"sinks": None}),
        ("minimax_m2", Route, {"bias": None}),
        ("qwen3_5_moe_text", DeltaRule, {"tiled": False}),
        ("gemma4_text", Attention, {"window": None}),
        ("gemma4_text", FeedForward, {"gating": SWIGLU}),
        ("gpt_oss", FeedForward, {"gating": replace(GATING, limit=1e9)}),
    ],
)
def test_each_feature_of_a_tiny_model_matters(family, kind, without):
    def fault(op, _):
        return replace(op, **without) if isinstance(op, kind) else op

    assert worst_gap(tiny_gguf(family), oracle(family), fault=fault) > 1000 * EQUAL


LLAMA3_ROPE = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KIMI_YARN = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
VARIANTS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}, "head_dim": 40}),
    "mistral": ("mistral", {"like": "llama", "head_dim": 32, "sliding_window": len(TOKENS)}),
    "yarn-betas": ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5}}),
    "yarn-attention-factor": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.1}}),
    "yarn-mscale": ("qwen3_moe", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    "glm-air": ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "rope_parameters": YARN}),
    "gpt-oss-unrounded": ("gpt_oss", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0}}),
    "v2-groups": ("deepseek_v2", {"n_routed_experts": 12, "topk_method": "group_limited_greedy", "q_lora_rank": 96}),
    "kimi": ("deepseek_v3", {"n_group": 1, "topk_group": 1, "rope_parameters": KIMI_YARN}),
    "v3-plain": ("deepseek_v3", {"norm_topk_prob": False, "rope_parameters": None, "topk_group": 4}),
    "hybrid-yarn": ("qwen3_5_text", {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}}),
    "hybrid-equal-heads": ("qwen3_5_text", {"linear_num_key_heads": 4, "linear_value_head_dim": 48}),
    "hybrid-every-fourth": ("qwen3_next", {"num_hidden_layers": 4, "layer_types": None}),
    "gemma-dense": (
        "gemma4_text",
        {"enable_moe_block": False, "final_logit_softcapping": None, "global_head_dim": 512},
    ),
    "gemma-unified": ("gemma4_unified_text", {"like": "gemma4_text", "enable_moe_block": False}),
}
QUICK = ("llama3", "mistral", "gpt-oss-unrounded", "kimi")


@pytest.mark.parametrize(
    "variant", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in VARIANTS]
)
def test_variants_equal_transformers(tmp_path, variant):
    family, config = VARIANTS[variant]
    assert_equal_on_every_backend(*converted(tmp_path, family, **config))


@pytest.mark.parametrize(
    "changes",
    [
        {"prefix": "", "tie_word_embeddings": None, "base_seqlen": 4096},
        {"n_head": 4, "num_key_value_heads": 2, "rope_theta": 1e6, "training_seqlen": 32768, "base_seqlen": 32768},
    ],
    ids=["like-7B", "TeleChat2"],
)
def test_variants_of_telechat(tmp_path, changes):
    config, weights = telechat_checkpoint(tmp_path / "checkpoint", **changes)
    (note,) = convert(tmp_path / "checkpoint", tmp_path / "model.gguf", "F32")
    assert f"the context is {config['training_seqlen']:,} tokens" in note
    assert planned(tmp_path / "model.gguf")[1].context_length == config["training_seqlen"]
    assert_equal_on_every_backend(tmp_path / "model.gguf", telechat_logits(config, weights, TOKENS))


def test_telechat_comes_with_its_template(gguf_of):
    metadata = open_model(gguf_of("telechat")).metadata
    turns = [("system", "Be brief."), ("user", "你好"), ("assistant", "the"), ("user", "a")]
    with contextlib.closing(ChatTemplate(metadata, None)) as template:
        prompt = template.render([{"role": role, "content": text} for role, text in turns])
    tokenizer = Tokenizer(metadata)
    first, reply, second = (tokenizer.encode(text, add_special=True) for text in ("Be brief.\n你好", "the", "a"))
    assert tokenizer.encode(prompt, add_special=True) == [USER, *first, BOT, *reply, END, USER, *second, BOT]
    assert tokenizer.end_tokens == {END}


def test_a_template_of_telechats_own_comes_first(tmp_path):
    telechat_checkpoint(tmp_path / "checkpoint")
    edit_json(tmp_path / "checkpoint/tokenizer_config.json", chat_template="its own")
    convert(tmp_path / "checkpoint", tmp_path / "model.gguf", "F16")
    assert open_model(tmp_path / "model.gguf").metadata.text("tokenizer.chat_template") == "its own"


def without(architecture, *keys):
    return dict.fromkeys(f"{architecture}.{key}" for key in keys)


def in_older_layout(source, out, ik):
    """llama.cpp's first layout has attn_kv_b alone. ik_llama.cpp's adds its two parts, as tall matrices."""
    stored, tensors = ggufs.read(source)[1], {}
    for name in (name for name in stored if name.endswith("attn_k_b.weight")):
        parts = {name: stored[name][0], name.replace("k_b", "v_b"): stored[name.replace("k_b", "v_b")][0]}
        key, value = parts.values()
        tensors[name.replace("k_b", "kv_b")] = np.concatenate([key.swapaxes(1, 2), value], 1).reshape(-1, key.shape[1])
        tensors |= {each: part.reshape(-1, part.shape[2]) if ik else None for each, part in parts.items()}
    old = open_model(source).metadata.under("deepseek2.attention")
    keys = {f"deepseek2.attention.{key}": old.integer(f"{key}_mla") for key in ("key_length", "value_length")}
    keys["deepseek2.attention.head_count_kv"] = old.integer("head_count")
    return ggufs.edited(
        source, out, keys | without("deepseek2.attention", "key_length_mla", "value_length_mla"), tensors
    )


@pytest.mark.parametrize("family", [pytest.param("deepseek_v2", marks=pytest.mark.full), "deepseek_v3"])
@pytest.mark.parametrize("ik", [False, True], ids=["fused", "ik"])
def test_deepseeks_other_layouts(tmp_path, family, ik):
    path = in_older_layout(tiny_gguf(family), tmp_path / "model.gguf", ik)
    assert_equal_on_every_backend(path, oracle(family))
    if not ik:
        llamacpp.quantize(path, tmp_path / "q8.gguf", "Q8_0")
        assert median_gap(run(tmp_path / "q8.gguf"), peer(tmp_path / "q8.gguf")) < ALIKE


GROUP_KEYS = ("expert_group_count", "expert_group_used_count")
NARROW = {"hidden_size": 32, "moe_intermediate_size": 8, "n_group": 8}


@pytest.mark.parametrize(
    ("family", "config", "keys"),
    [
        ("deepseek_v3", {"n_routed_experts": 256, "num_experts_per_tok": 8, "topk_group": 4}, GROUP_KEYS),
        (
            "deepseek_v2",
            {"n_routed_experts": 160, "num_experts_per_tok": 6, "topk_group": 3, "topk_method": "group_limited_greedy"},
            (*GROUP_KEYS, "expert_gating_func", "expert_weights_norm"),
        ),
    ],
    ids=["R1", "V2"],
)
def test_a_published_router_keeps_its_groups_without_their_keys(tmp_path, family, config, keys):
    source, expected = converted(tmp_path, family, **NARROW, **config)
    path = ggufs.edited(source, tmp_path / "bare.gguf", without("deepseek2", *keys))
    assert_equal_on_every_backend(path, expected)
    assert f"{config['topk_group']} of 8" in " ".join(planned(path)[1].notes)
    ungrouped = ggufs.edited(source, tmp_path / "ungrouped.gguf", {f"deepseek2.{key}": 1 for key in GROUP_KEYS})
    assert worst_gap(ungrouped, expected) > 1000 * EQUAL


def test_kimi_keeps_its_yarn_without_the_beta_keys(tmp_path):
    config = {
        "n_routed_experts": 384,
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": KIMI_YARN | {"rope_theta": 5e4},
    }
    config["rope_parameters"]["original_max_position_embeddings"] = 4096  # so that the two ramps differ
    source, expected = converted(tmp_path, "deepseek_v3", **NARROW | config)
    betas = ("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
    path = ggufs.edited(source, tmp_path / "bare.gguf", without("deepseek2", *betas))
    assert_equal_on_every_backend(path, expected)
    assert "Kimi K2" in " ".join(planned(path)[1].notes)
    usual = ggufs.edited(source, tmp_path / "usual.gguf", {f"deepseek2.{betas[0]}": 32.0})
    assert worst_gap(usual, expected) > 10 * EQUAL


def test_a_v2_file_from_before_the_gating_keys(tmp_path):
    keys = without("deepseek2", *GROUP_KEYS, "expert_gating_func", "expert_weights_norm", "attention.q_lora_rank")
    path = ggufs.edited(tiny_gguf("deepseek_v2"), tmp_path / "model.gguf", keys)
    assert_equal_on_every_backend(path, oracle("deepseek_v2"))


@pytest.mark.parametrize(("family", "architecture"), [("deepseek_v3", "deepseek2"), ("glm4_moe", "glm4moe")])
def test_a_layer_for_multi_token_prediction_is_not_run(tmp_path, family, architecture):
    stored = ggufs.read(tiny_gguf(family))[1]
    extra = {name.replace("blk.1.", "blk.2."): tensor for name, tensor in stored.items() if name.startswith("blk.1.")}
    shapes = {"eh_proj": (256, 512), "embed_tokens": (512, 256), "shared_head_head": (512, 256)}
    shapes |= dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), (256,))
    extra |= {f"blk.2.nextn.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    keys = {f"{architecture}.block_count": 3, f"{architecture}.nextn_predict_layers": 1}
    path = ggufs.edited(tiny_gguf(family), tmp_path / "model.gguf", keys, extra)
    assert_equal_on_every_backend(path, oracle(family))
    assert np.abs(peer(path) - oracle(family)).max() < EQUAL
