"""TeleChat, which transformers lacks: a small checkpoint as it is published, and its forward pass in plain numpy."""

import json

import numpy as np
import torch

from tests.support.models import save_bin_shards
from tests.support.vocabularies import sentencepiece_model

END, USER, BOT = 2, 20, 21
CONFIG = {
    "architectures": ["TelechatForCausalLM"],
    "model_type": "telechat",
    "vocab_size": 768,
    "hidden_size": 320,
    "ffn_hidden_size": 256,
    "n_head": 2,
    "n_inner": None,
    "n_layer": 2,
    "layer_norm_epsilon": 1e-5,
    "seq_length": 8192,
    "training_seqlen": 8192,
    "embed_layernorm": False,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": END,
}


def telechat_checkpoint(folder, prefix="transformer.", **changes):
    """Returns its config, and its weights without their prefix. A change to None removes the key."""
    config = {key: value for key, value in (CONFIG | changes).items() if value is not None}
    width, inner = config["hidden_size"], config["ffn_hidden_size"]
    keys = width // config["n_head"] * config.get("num_key_value_heads", config["n_head"])
    layer = {
        "input_layernorm.weight": (width,),
        "self_attention.query.weight": (width, width),
        "self_attention.key_value.weight": (2 * keys, width),
        "self_attention.dense.weight": (width, width),
        "self_attention.dense.bias": (width,),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
        "mlp.down_proj.bias": (width,),
    }
    shapes = {f"h.{index}.{name}": shape for index in range(config["n_layer"]) for name, shape in layer.items()}
    shapes |= {"word_embeddings.weight": (config["vocab_size"], width), "ln_f.weight": (width,)}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    generator, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        mean, spread = (name.endswith("weight"), 0.25) if len(shape) == 1 else (0, shape[1] ** -0.5)
        weights[name] = generator.normal(mean, spread, shape).astype(np.float16)

    folder.mkdir()
    stored = {name if "lm_head" in name else prefix + name: torch.from_numpy(each) for name, each in weights.items()}
    save_bin_shards(folder, stored)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": False, "eos_token": "<_end>"}))
    symbols = (*(f"<reserve{token}>" for token in range(END + 1, USER)), "<_user>", "<_bot>")
    pieces = {"unk_piece": "<_unk>", "bos_piece": "<_start>", "eos_piece": "<_end>", "user_defined_symbols": symbols}
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**pieces))
    return config, weights


def telechat_logits(config, weights, tokens):
    count, heads = len(tokens), config["n_head"]
    size = config["hidden_size"] // heads

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_epsilon"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T.astype(np.float64) + weights.get(f"{name}.bias", 0)

    # Dynamic NTK: alpha goes 1, 3, 7 as the length doubles, and a shorter text counts as one of the training length.
    alpha, reach = 1, config.get("base_seqlen", 8192)
    while reach < max(count, config["training_seqlen"]):
        alpha, reach = 2 * alpha + 1, 2 * reach
    base = config.get("rope_theta", 10000) * alpha ** (size / (size - 2))
    turns = np.exp(1j * np.outer(np.arange(count), base ** (-np.arange(0, size, 2) / size)))[:, None]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["word_embeddings.weight"][tokens].astype(np.float64)
    for layer in (f"h.{index}" for index in range(config["n_layer"])):
        normed = norm(x, f"{layer}.input_layernorm")
        queries = linear(normed, f"{layer}.self_attention.query").reshape(count, heads, size)
        fused = linear(normed, f"{layer}.self_attention.key_value").reshape(count, -1, 2, size)
        keys, values = np.moveaxis(fused.repeat(heads // fused.shape[1], 1), 2, 0)
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotate(queries), rotate(keys)) / np.sqrt(size)))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
        x = x + linear(mixed.reshape(count, -1), f"{layer}.self_attention.dense")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{role}_proj") for role in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "ln_f"), "lm_head" if "lm_head.weight" in weights else "word_embeddings")
