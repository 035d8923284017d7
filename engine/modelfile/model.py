"""A model on disk."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from engine.errors import MoeboxError
from engine.modelfile.header import Header, TensorInfo, read_header
from engine.modelfile.metadata import Metadata


@dataclass(frozen=True)
class ModelFile:
    paths: tuple[Path, ...]  # indexed by a tensor's `shard`
    metadata: Metadata
    tensors: Mapping[str, TensorInfo]
    size_bytes: int


def open_model(path: Path) -> ModelFile:
    """Reads the header of a GGUF file, or of the only one in a folder."""
    if path.is_dir():
        found = sorted(path.glob("*.gguf"))
        if len(found) != 1:
            raise MoeboxError(f"{path} holds {len(found)} GGUF files", "give the path of one .gguf file")
        path = found[0]
    header = read_file_header(path)
    if header.metadata.integer("split.count", 1) > 1:
        raise MoeboxError(f"{path} is one shard of a split model", "merge the shards with `llama-gguf-split --merge`")
    return ModelFile((path,), header.metadata, {tensor.name: tensor for tensor in header.tensors}, header.file_size)


def read_file_header(path: Path) -> Header:
    try:
        if path.exists() and not path.is_file():
            raise MoeboxError(f"{path} is not a regular file", "give the path of a .gguf file")
        with path.open("rb") as file:
            descriptor = file.fileno()
            size = os.fstat(descriptor).st_size
            return read_header(lambda offset, length: os.pread(descriptor, length, offset), size, str(path))
    except OSError as error:
        raise MoeboxError(f"cannot read {path} ({error.strerror})", "check the path and its permissions") from error
