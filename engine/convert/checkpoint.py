"""A checkpoint's files, and the weights in them."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.convert.documents import (
    DOWNLOAD_AGAIN,
    Document,
    damaged,
    read_optional,
    refuse_lfs_pointer,
    unreadable,
)
from engine.errors import MoeboxError

Rows = NDArray[np.float32]

USE_GGUF = "use a GGUF file of this model"
CHUNK_VALUES = 1 << 20
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OPTIONAL = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def checkpoint_files(names: Iterable[str]) -> list[str]:
    """The files of a listing that a conversion needs. A listing that lacks one is refused."""
    present = {name for name in names if "/" not in name}
    if "config.json" not in present:
        raise MoeboxError("the checkpoint has no config.json", "give a model as transformers saves it")
    if _SINGLE in present:
        weights = [_SINGLE]
    elif _INDEX in present:
        # Mistral's repositories hold a second copy of the weights, in their own layout.
        shards = (name for name in present if name.endswith(".safetensors") and not name.startswith("consolidated"))
        weights = [_INDEX, *sorted(shards)]
    else:
        raise MoeboxError(
            f"the checkpoint has neither {_SINGLE} nor {_INDEX}",
            f"download its safetensors weights (.bin files are not read), or {USE_GGUF}",
        )
    if "tokenizer.json" not in present:
        raise MoeboxError("the checkpoint has no tokenizer.json", "copy it from the model that this one was made from")
    return ["config.json", "tokenizer.json", *(name for name in _OPTIONAL if name in present), *weights]


@dataclass(frozen=True)
class Weight:
    """A stored tensor, seen as rows. A vector is a column: one value a row."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    def rows(self, start: int, stop: int) -> Rows:
        # Read, not mapped: memory stays at one chunk, and a file that shrinks is an error rather than SIGBUS.
        storage, count = np.dtype(_STORAGE[self.dtype]), (stop - start) * self.width
        try:
            stored = np.fromfile(self.path, storage, count, offset=self.offset + start * self.width * storage.itemsize)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if stored.size != count:
            raise MoeboxError(f"{self.path} changed while it was read", "try again when it is complete")
        values = (stored.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else stored
        return values.astype(np.float32, copy=False).reshape(-1, self.width)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[Rows]:
        stop = math.prod(self.shape) // self.width if stop is None else stop
        step = max(1, CHUNK_VALUES // self.width)
        for first in range(start, stop, step):
            yield self.rows(first, min(first + step, stop))


class _Index(Document):
    weight_map: dict[str, str]


class Checkpoint:
    """Hands each weight out once, so that what no family asked for can be named."""

    def __init__(self, folder: Path, files: list[str]) -> None:
        shards = [_SINGLE] if _SINGLE in files else read_optional(_Index, folder / _INDEX).weight_map.values()
        self._folder = folder
        self._weights: dict[str, Weight] = {}
        for shard in sorted(set(shards)):
            if shard not in files:
                raise MoeboxError(f"the shard {shard!r} is missing from {folder}", DOWNLOAD_AGAIN)
            for name, weight in _read_shard(folder / shard):
                if name in self._weights:
                    raise damaged(folder, f"the tensor {name} is in both {self._weights[name].path.name} and {shard}")
                # Old checkpoints store this buffer, which transformers computes again from the config.
                if not name.endswith(".rotary_emb.inv_freq"):
                    self._weights[name] = weight

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def take(self, name: str, *shape: int) -> Weight:
        weight = self._weights.pop(name, None)
        if weight is None:
            raise MoeboxError(f"{self._folder} lacks the tensor {name}", DOWNLOAD_AGAIN)
        if weight.dtype not in _STORAGE:
            raise MoeboxError(
                f"the tensor {name} is stored as {weight.dtype}", f"use a checkpoint in one of {', '.join(_STORAGE)}"
            )
        if weight.shape != shape:
            raise MoeboxError(
                f"the tensor {name} has the shape {list(weight.shape)}, and config.json implies {list(shape)}",
                "use the config.json that belongs to these weights",
            )
        return weight

    def require_all_taken(self) -> None:
        if self._weights:
            raise MoeboxError(
                f"{self._folder} holds tensors that the model in its config.json does not use "
                f"({len(self._weights)}, such as {min(self._weights)})",
                "use the config.json that belongs to these weights, and merge any adapter first",
            )


def _read_shard(path: Path) -> Iterator[tuple[str, Weight]]:
    """The library checks the header against the file; it does not tell offsets, and reads BF16 only through torch."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek().decode("latin-1"))
            with safe_open(path, "numpy") as checked:
                names = checked.keys()
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise unreadable(path, error) from error
    except SafetensorError as error:
        raise MoeboxError(f"{path} is damaged or cut short ({error})", DOWNLOAD_AGAIN) from error
    for name in names:
        entry = header[name]
        yield name, Weight(path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
