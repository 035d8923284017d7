"""GGUF files and blocks made with the gguf package, for tests that need one that no converter would write."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from engine.modelfile.weight_types import FLOAT_TYPES


def read(path):
    """A file's keys as {key: (value, types)}, and its tensors as {name: (stored array, type)}."""
    reader = gguf.GGUFReader(path)
    keys = {key: (field.contents(), field.types) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write(path, keys, tensors, **options):
    writer = gguf.GGUFWriter(path, keys["general.architecture"][0], **options)
    for key, (value, types) in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, *types)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(source, out, keys=None, tensors=None):
    """A copy with some keys and tensors replaced, or removed where the new value is None."""
    old_keys, old_tensors = read(source)
    for key, value in (keys or {}).items():
        kind = (
            gguf.GGUFValueType.UINT32
            if type(value) is int
            else value is not None and gguf.GGUFValueType.get_type(value)
        )
        old_keys[key] = None if value is None else (value, [kind])
    for name, value in (tensors or {}).items():
        old_tensors[name] = (value, Type.F32) if isinstance(value, np.ndarray) else value
    return write(out, *({name: value for name, value in each.items() if value} for each in (old_keys, old_tensors)))


def random_rows(generator, kind, rows, columns, sizes=(0.05, 50)):
    """Stored rows of any type. Blocks are random bytes, kept if their largest weight is within `sizes`."""
    if kind in FLOAT_TYPES:
        return gguf.quantize(generator.standard_normal((rows, columns), np.float32) * sizes[0], kind).view(np.uint8)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    wanted, kept = rows * columns // values, np.empty((0, size), np.uint8)
    while len(kept) < wanted:
        blocks = generator.integers(0, 256, (4 * wanted + 64, size), np.uint8)
        if kind == Type.NVFP4:  # four scales would seldom all be small
            blocks[:, :4] &= 0x8F | blocks[:, 4:5] & 0x70
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
        kept = np.concatenate([kept, blocks[(largest > sizes[0]) & (largest < sizes[1])]])
    return kept[:wanted].reshape(rows, -1)
