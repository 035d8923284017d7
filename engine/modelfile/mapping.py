"""A model's weights, mapped from its files."""

import errno
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.errors import MoeboxError
from engine.modelfile.header import TensorInfo
from engine.modelfile.metadata import DOWNLOAD_AGAIN
from engine.modelfile.model import ModelFile
from engine.units import MIB

Progress = Callable[[int, int], None]  # bytes done, bytes in all

MADV_POPULATE_READ = 22  # Linux 5.14
PIECE = 32 * MIB


class MappedWeights:
    def __init__(self, model: ModelFile) -> None:
        self._paths = model.paths
        self._maps = [_map(path) for path in model.paths]
        if sum(map(len, self._maps)) != model.size_bytes:
            raise MoeboxError(f"{model.paths[0]} changed after its header was read", "start the model again")

    def require_whole(self) -> None:
        """Reading past the end of a file that has shrunk since it was mapped would kill the process with SIGBUS."""
        for path, mapped in zip(self._paths, self._maps, strict=True):
            if mapped.size() < len(mapped):
                raise MoeboxError(f"{path} was cut short while it was in use", DOWNLOAD_AGAIN)

    def stored(self, tensor: TensorInfo) -> NDArray[np.uint8]:
        """The tensor's bytes, in its own shape but for the last dimension, which counts the bytes of a row."""
        data = np.frombuffer(self._maps[tensor.shard], np.uint8, tensor.nbytes, tensor.offset)
        return data.reshape(*tensor.shape[:-1], -1)

    def fetch(self, tensors: Sequence[TensorInfo], progress: Progress | None) -> None:
        """Brings the tensors into memory now, so that no request waits for the disk."""
        done, total = 0, sum(tensor.nbytes for tensor in tensors)
        for tensor in sorted(tensors, key=lambda tensor: (tensor.shard, tensor.offset)):
            for start in range(0, tensor.nbytes, PIECE):
                length = min(PIECE, tensor.nbytes - start)
                self._fetch_piece(tensor.shard, tensor.offset + start, length)
                done += length
                if progress:
                    progress(done, total)

    def _fetch_piece(self, shard: int, offset: int, length: int) -> None:
        self.require_whole()
        mapped, lead = self._maps[shard], offset % mmap.PAGESIZE
        try:
            mapped.madvise(MADV_POPULATE_READ, offset - lead, length + lead)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise MoeboxError(
                    f"cannot read {self._paths[shard]} at byte {offset:,} ({error.strerror})",
                    f"check the disk, or {DOWNLOAD_AGAIN}",
                ) from error
            np.frombuffer(mapped, np.uint8, length, offset)[:: mmap.PAGESIZE].max()  # an older kernel: touch each page


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise MoeboxError(f"cannot map {path} ({error})", "check that the file is there and can be read") from error
