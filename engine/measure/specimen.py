"""Small made-up models, on which kernels can be checked where there is no real one."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from engine.modelfile.weight_types import FLOAT_TYPES, WEIGHT_TYPES

WIDTH, HEADS, EXPERTS, ACTIVE = 256, 4, 4, 2
RANK, PLAIN, ROTATED, STATE, TAPS = 512, 128, 64, 128, 4  # as in DeepSeek's and Qwen3.5's layers

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Specimen:
    architecture: str
    layers: int
    keys: Mapping[str, int]
    matrices: Shapes  # of each layer; they take the types in turn
    floats: Shapes
    types: Sequence[gguf.GGMLQuantizationType] = (gguf.GGMLQuantizationType.Q8_0,)


DENSE = {f"ffn_{role}": (WIDTH, WIDTH) for role in ("gate", "up", "down")}
EVERY_TYPE = Specimen(
    "llama",
    4,
    {"expert_count": EXPERTS, "expert_used_count": ACTIVE},
    {f"attn_{role}": (WIDTH, WIDTH) for role in ("q", "k", "v", "output")}
    | {f"{name}_exps": (EXPERTS, *shape) for name, shape in DENSE.items()},
    {"ffn_norm.weight": (WIDTH,), "ffn_gate_inp.weight": (EXPERTS, WIDTH)},
    WEIGHT_TYPES,
)
LATENT_ATTENTION = Specimen(
    "deepseek2",
    1,
    {"attention.key_length_mla": PLAIN + ROTATED, "attention.value_length_mla": PLAIN, "attention.kv_lora_rank": RANK}
    | {"rope.dimension_count": ROTATED, "leading_dense_block_count": 1},
    {"attn_q": (HEADS * (PLAIN + ROTATED), WIDTH), "attn_kv_a_mqa": (RANK + ROTATED, WIDTH), **DENSE}
    | {"attn_k_b": (HEADS, RANK, PLAIN), "attn_v_b": (HEADS, PLAIN, RANK), "attn_output": (WIDTH, HEADS * PLAIN)},
    {"ffn_norm.weight": (WIDTH,), "attn_kv_a_norm.weight": (RANK,)},
)
DELTA_RULE = Specimen(
    "qwen35",
    1,
    {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.state_size": STATE, "ssm.inner_size": 2 * STATE}
    | {"ssm.conv_kernel": TAPS},
    {"attn_qkv": (4 * STATE, WIDTH), "attn_gate": (2 * STATE, WIDTH), "ssm_out": (WIDTH, 2 * STATE), **DENSE}
    | {"ssm_beta": (2, WIDTH), "ssm_alpha": (2, WIDTH)},
    {"post_attention_norm.weight": (WIDTH,), "ssm_norm.weight": (STATE,), "ssm_conv1d.weight": (4 * STATE, TAPS)}
    | {"ssm_a": (2,), "ssm_dt.bias": (2,)},
)
SPECIMENS = EVERY_TYPE, LATENT_ATTENTION, DELTA_RULE


def write_specimen(specimen: Specimen, path: Path) -> None:
    writer, random = gguf.GGUFWriter(path, specimen.architecture), np.random.default_rng(0)
    keys = {"block_count": specimen.layers, "context_length": 128, "embedding_length": WIDTH}
    for key, value in (keys | {"attention.head_count": HEADS, **specimen.keys}).items():
        writer.add_uint32(f"{specimen.architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    floats = _in_each_layer(specimen, {"attn_norm.weight": (WIDTH,), **specimen.floats})
    for name, shape in (*floats, ("output_norm.weight", (WIDTH,))):
        values = np.ones(shape, np.float32) if len(shape) == 1 else random.standard_normal(shape, np.float32)
        writer.add_tensor(name, -values if name.endswith("ssm_a") else values)  # a state must decay
    matrices = (
        *_in_each_layer(specimen, specimen.matrices),
        ("token_embd", (WIDTH, WIDTH)),
        ("output", (WIDTH, WIDTH)),
    )
    for (name, shape), kind in zip(matrices, itertools.cycle(specimen.types)):
        blocks = random.choice(_blocks(random, kind), math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0])
        writer.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _in_each_layer(specimen: Specimen, shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    return ((f"blk.{layer}.{name}", shape) for layer in range(specimen.layers) for name, shape in shapes.items())


def _blocks(random: np.random.Generator, kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    """Most types have no quantiser here, so these are the random blocks whose scales happen to be like a model's."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if kind in FLOAT_TYPES:
        return gguf.quantize(random.standard_normal((1, 4096), np.float32) / 16, kind).view(np.uint8).reshape(-1, size)
    blocks = random.integers(0, 256, ((1 << 19) // values, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    chosen: NDArray[np.uint8] = blocks[(peaks > 0.02) & (peaks < 0.3)]
    return chosen
