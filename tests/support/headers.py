"""GGUF headers written byte by byte, so that they can lie, and mutations of valid ones.

The weights are holes in a sparse file, which cost nothing.
"""

import math
import os
import struct

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf import GGUFValueType as Kind

from engine.errors import MoeboxError
from engine.families import FAMILIES, build_graph
from engine.modelfile.header import NUMBER_TYPES
from engine.modelfile.metadata import PackedStrings
from engine.modelfile.model import open_model
from engine.modelfile.shards import shard_path
from engine.planner.planner import plan_model
from engine.settings import Settings
from engine.text.tokenizer import check_tokenizer
from engine.units import round_up
from tests.support.engines import MACHINE, PROFILE

MAX_FILE_BYTES = 1 << 40
NASTY = "\x1b[2J\n\x00\x9b\u202e"
NUMBERS = (0, 1, 2, 3, 31, 32, 255, 256, 1024, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 1.0, 1e-29, 1e29, 5e-324, 1e308, math.inf, math.nan)
WORDS = ("", "yarn", "linear", "none", "gpt2", "llama", NASTY, NASTY * 10_000, *FAMILIES)
OPTIONAL_KEYS = """expert_count expert_used_count expert_group_count expert_group_used_count expert_gating_func
expert_weights_scale expert_shared_count leading_dense_block_count nextn_predict_layers attention.key_length
attention.value_length attention.sliding_window attention.scale rope.dimension_count rope.scale_linear
rope.scaling.type rope.scaling.factor rope.scaling.original_context_length rope.scaling.yarn_log_multiplier
rope.scaling.attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_ext_factor
attention.sliding_window_pattern attention.key_length_mla attention.value_length_mla expert_weights_norm
rope.scaling.yarn_attn_factor rope.freq_base_swa embedding_scale final_logit_softcapping logit_scale pooling_type"""


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def tensor(name=b"t", sizes=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file(keys=(), tensors=(), counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return b"".join((b"GGUF", struct.pack("<IQQ", version, *counts), *keys, *tensors, bytes(1024)))


def parts(path):
    """A model as {key: value} and {tensor: (shape, type)}."""
    model = open_model(path)
    return dict(model.metadata.values), {each.name: (each.shape, each.type) for each in model.tensors.values()}


def write(path, keys, tensors):
    entries, end = [], 0
    for name, (shape, kind) in tensors.items():
        entries.append(tensor(name.encode(), shape[::-1], kind, end))
        values, size = GGML_QUANT_SIZES.get(kind, (1, 1))
        end = min(round_up(end + math.prod(shape) // values * size, 32), MAX_FILE_BYTES)
    data = file([_entry(name.encode(), value) for name, value in keys.items()], entries)
    path.write_bytes(data)
    os.truncate(path, len(data) + end)
    return path


def split(keys, tensors, count):
    """The keys and tensors of each shard."""
    totals = {"split.count": count, "split.tensors.count": len(tensors)}
    return [
        (({} if index else keys) | totals | {"split.no": index}, dict(list(tensors.items())[index::count]))
        for index in range(count)
    ]


def write_shards(whole, shards):
    return [write(shard_path(whole, index, len(shards)), *shard) for index, shard in enumerate(shards)]


def write_mutant(folder, keys, tensors, random):
    """Changes some keys, tensors or bytes of a model, whole or split, and returns one of its files."""
    shards = split(keys, tensors, random.choice((1, 1, 1, 3)))
    for _ in range(random.randint(0, 3)):
        _mutate(*random.choice([shards[0], *shards]), keys["general.architecture"], random)
    paths = write_shards(folder / "mutant.gguf", shards)
    if random.randrange(4) == 3:
        with random.choice(paths).open("r+b") as out:
            out.seek(random.randrange(1 << random.randint(4, 15)))
            if patch := random.choice((b"", random.randbytes(1), struct.pack("<Q", random.choice(NUMBERS)))):
                out.write(patch)
            else:
                out.truncate()
    return random.choice(paths)


def outcome(path):
    """The plan, or a refusal that is fit to print. Any other exception is a fault."""
    try:
        model = open_model(path)
        graph = build_graph(model)
        check_tokenizer(model.metadata)
        return plan_model(graph, MACHINE, PROFILE, Settings())
    except MoeboxError as error:
        assert error.cause and error.remedy and len(str(error)) < 10_000, str(error)[:300]
        assert not set(str(error)) & set("\x1b\n\x00\x9b\u202e")
        return error


def _mutate(keys, tensors, architecture, random):
    own = [name for name in keys if name.startswith(architecture)]
    optional = [f"{architecture}.{name}" for name in OPTIONAL_KEYS.split()]
    name = random.choice([*keys, *own, *own, *optional, "general.alignment", "general.type"])
    weight = random.choice(list(tensors))
    shape, kind = tensors[weight]
    match random.randrange(10):
        case 0:
            keys.pop(name, None)
        case 1 | 2:
            keys[name] = random.choice(FLOATS if type(keys.get(name)) is float else NUMBERS)
        case 3:
            keys[name] = random.choice((*FLOATS, -1, True, np.arange(2), np.zeros(0), PackedStrings(text(b"\xff"), 1)))
        case 4:
            keys[random.choice([name, *(each for each in keys if type(keys[each]) is str)])] = random.choice(WORDS)
        case 5:
            tensors[random.choice((weight + NASTY, weight.replace("weight", "bias"), "rope_freqs.weight"))] = (
                shape,
                kind,
            )
        case 6 if len(tensors) > 1:
            del tensors[weight]
        case 7:
            sizes = (1, 32, *shape, random.choice(NUMBERS))
            tensors[weight] = tuple(random.choice(sizes) for _ in range(random.randint(1, 4))), kind
        case 8:
            tensors[weight] = shape, random.choice((*GGMLQuantizationType, 4, 139, 999))
        case 9:  # one size changes wherever it occurs, which may leave a valid model
            old, new = random.choice(shape), random.choice(NUMBERS)
            keys |= {each: new for each, value in keys.items() if type(value) is int and value == old}
            for each, (sizes, stored) in tensors.items():
                tensors[each] = tuple(new if size == old else size for size in sizes), stored


def _entry(name, value):
    if isinstance(value, str | bytes):
        return key(name, Kind.STRING, text(value.encode() if isinstance(value, str) else value))
    if isinstance(value, PackedStrings):
        return key(name, Kind.ARRAY, struct.pack("<IQ", Kind.STRING, value.count) + value.data)
    array = np.asarray(value)
    kind = next(kind for kind, dtype in NUMBER_TYPES.items() if dtype == array.dtype)
    if array.ndim:
        return key(name, Kind.ARRAY, struct.pack("<IQ", kind, len(array)) + array.tobytes())
    return key(name, kind, array.tobytes())
