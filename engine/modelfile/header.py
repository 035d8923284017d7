"""Reads the header of one GGUF file, believing no count or offset until it is checked against the file's size.

The bytes come from a function that reads a range, so the file may be remote, and no weight is needed.
"""

import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from engine.errors import MoeboxError
from engine.modelfile.metadata import DOWNLOAD_AGAIN, Metadata, PackedStrings, Value
from engine.units import MIB, format_bytes

ReadRange = Callable[[int, int], bytes]  # (offset, length) to exactly those bytes

# The largest published headers hold about 15 MiB, 800,000 strings, 100 keys and 2,000 tensors.
MAX_HEADER_BYTES = 48 * MIB
MAX_STRINGS = 2_000_000
MAX_KEYS = 8192
MAX_TENSORS = 32768
MAX_NAME_BYTES = 1024
MAX_TEXT_BYTES = 20 * MIB  # one string; some files embed a whole tokenizer.json
FIRST_READ = MIB

SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in numpy's order: the last is the length of a row
    offset: int  # from the start of its file
    shard: int = 0

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: tuple[TensorInfo, ...]
    file_size: int


def read_header(read: ReadRange, size: int, name: str) -> Header:
    """Reads the header of the file called `name`, which is `size` bytes long."""
    cursor = _Cursor(read, size, name)
    _check_signature(cursor)
    tensor_count = cursor.count("tensors", least_bytes=32, limit=MAX_TENSORS)
    values: dict[str, Value] = {}
    for _ in range(cursor.count("keys", least_bytes=13, limit=MAX_KEYS)):
        key = cursor.string(MAX_NAME_BYTES)
        if key in values:
            raise cursor.damaged(f"the key {key!r} appears twice")
        values[key] = _read_value(cursor, key)
    metadata = Metadata(values, name)

    entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.integer("general.alignment", GGUF_DEFAULT_ALIGNMENT, least=8)
    if alignment & (alignment - 1):
        raise metadata.invalid("general.alignment", f"is {alignment}, which is not a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    tensors = tuple(TensorInfo(each.name, each.type, each.shape, data_start + each.offset) for each in entries)
    _check_layout(cursor, tensors, alignment)
    return Header(metadata, tensors, size)


class _Cursor:
    """A position in the file. It fetches bytes as they are needed, in ranges that double."""

    def __init__(self, read: ReadRange, size: int, name: str) -> None:
        self.size, self.name, self.position = size, name, 0
        self._read = read
        self._data = bytearray()
        self._strings_left = MAX_STRINGS

    def damaged(self, problem: str) -> MoeboxError:
        return MoeboxError(f"{self.name} is damaged ({problem})", DOWNLOAD_AGAIN)

    def cut_short(self, needed: int) -> MoeboxError:
        return MoeboxError(
            f"{self.name} is cut short (it has {self.size:,} bytes, and its header needs at least {needed:,})",
            DOWNLOAD_AGAIN,
        )

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        self._fetch(self.position)
        with memoryview(self._data) as view:
            return bytes(view[start : self.position])

    def peek(self, length: int) -> bytes:
        data = self.take(min(length, self.size - self.position))
        self.position -= len(data)
        return data

    def scalar(self, layout: str) -> int:
        value: int = struct.unpack(layout, self.take(struct.calcsize(layout)))[0]
        return value

    def count(self, what: str, least_bytes: int, limit: int) -> int:
        count = self.scalar("<Q")
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what} at byte {self.position - 8:,}, and the limit is {limit:,}")
        if self.position + count * least_bytes > self.size:
            raise self.cut_short(self.position + count * least_bytes)
        return count

    def string(self, limit: int) -> str:
        return self.take(self.count("bytes of text", least_bytes=1, limit=limit)).decode(errors="replace")

    def strings(self) -> PackedStrings:
        count = self.count("strings", least_bytes=8, limit=self._strings_left)
        self._strings_left -= count
        data, length_at = self._data, struct.Struct("<Q").unpack_from
        end, fetched = self.position, len(data)
        for _ in range(count):
            if end + 8 > fetched:
                self._fetch(end + 8)
                fetched = len(data)
            end += 8 + length_at(data, end)[0]
        return PackedStrings(self.take(end - self.position), count)

    def _fetch(self, end: int) -> None:
        have = len(self._data)
        if end <= have:
            return
        if end > self.size:
            raise self.cut_short(end)
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is longer than the limit of {format_bytes(MAX_HEADER_BYTES)}")
        wanted = min(max(end, 2 * have, FIRST_READ), self.size, MAX_HEADER_BYTES)
        self._data += self._read(have, wanted - have)
        if len(self._data) != wanted:
            raise MoeboxError(f"{self.name} changed while it was read", "try again when it is complete")


def _check_signature(cursor: _Cursor) -> None:
    start = cursor.peek(64)
    if not start.startswith(b"GGUF"):
        raise _not_gguf(cursor.name, start)
    cursor.take(4)
    version = cursor.scalar("<I")
    if version in (2 << 24, 3 << 24):
        raise MoeboxError(f"{cursor.name} is a big-endian GGUF file", "use the model's little-endian file")
    if version not in (2, 3):
        raise MoeboxError(f"{cursor.name} is GGUF version {version}", "use a file of version 2 or 3")


def _not_gguf(name: str, start: bytes) -> MoeboxError:
    if not start:
        return MoeboxError(f"{name} is empty", DOWNLOAD_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        return MoeboxError(f"{name} is a Git LFS pointer, not the model", "run `git lfs pull` in its repository")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return MoeboxError(f"{name} is a web page, not a model", "download the file itself, or use `moebox pull`")
    return MoeboxError(f"{name} is not a GGUF file", "give a .gguf file; `moebox convert` makes one from a checkpoint")


def _read_value(cursor: _Cursor, key: str) -> Value:
    kind = cursor.scalar("<I")
    if kind in SCALAR_FORMATS:
        return cursor.scalar(SCALAR_FORMATS[kind])
    if kind == GGUFValueType.STRING:
        return cursor.string(MAX_TEXT_BYTES)
    if kind == GGUFValueType.ARRAY:
        kind = cursor.scalar("<I")
        if kind == GGUFValueType.STRING:
            return cursor.strings()
        if kind in SCALAR_FORMATS:
            dtype = np.dtype(SCALAR_FORMATS[kind])
            count = cursor.count("numbers", least_bytes=dtype.itemsize, limit=MAX_HEADER_BYTES)
            return np.frombuffer(cursor.take(count * dtype.itemsize), dtype)
    raise cursor.damaged(f"the key {key!r} holds values of type {kind}")


def _read_tensor_entry(cursor: _Cursor) -> TensorInfo:
    name = cursor.string(MAX_NAME_BYTES)
    rank = cursor.scalar("<I")
    if not 1 <= rank <= 4:
        raise cursor.damaged(f"the tensor {name!r} has {rank} dimensions")
    *sizes, type_id, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    try:
        kind = GGMLQuantizationType(type_id)
    except ValueError:
        raise MoeboxError(
            f"in {cursor.name}, the tensor {name!r} has type {type_id}, which is not a standard GGUF type",
            "choose another quant of this model, such as Q4_K_M or Q8_0",
        ) from None
    if not all(0 < size < 2**31 for size in sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
        raise cursor.damaged(f"the {kind.name} tensor {name!r} cannot have the shape {sizes[::-1]}")
    return TensorInfo(name, kind, tuple(sizes[::-1]), offset)


def _check_layout(cursor: _Cursor, tensors: tuple[TensorInfo, ...], alignment: int) -> None:
    names: set[str] = set()
    for tensor in tensors:
        if tensor.name in names:
            raise cursor.damaged(f"the tensor {tensor.name!r} appears twice")
        if tensor.offset % alignment:
            raise cursor.damaged(f"the tensor {tensor.name!r} is not aligned to {alignment} bytes")
        names.add(tensor.name)
    in_order = sorted(tensors, key=lambda tensor: tensor.offset)
    for first, second in itertools.pairwise(in_order):
        if first.offset + first.nbytes > second.offset:
            raise cursor.damaged(f"the tensors {first.name!r} and {second.name!r} overlap")
    if in_order and (end := in_order[-1].offset + in_order[-1].nbytes) > cursor.size:
        raise cursor.cut_short(end)
