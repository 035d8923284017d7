"""A file that is arriving in pieces, with a ledger of how much of each piece is saved.

The ledger is a header, and then a 64-bit count for each piece. A count is written after its bytes, so it is exact
after a kill. Only a whole piece is flushed to the disk first, so after a reboot the others are fetched again.
"""

import contextlib
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from engine.units import MIB

LEAST_PIECE_BYTES = 8 * MIB
MOST_PIECE_BYTES = 128 * MIB  # hubs ration requests, and a reboot loses a piece for each connection
PIECES = 16  # between those bounds

_HEADER = struct.Struct("<Q40s")  # a piece's size, and the boot that the counts are from
_COUNT = struct.Struct("<Q")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Partial:
    """Threads may fill different pieces at once."""

    def __init__(self, target: Path, size: int) -> None:
        self.target, self.size = target, size
        self.path = target.with_name(f"{target.name}.part")
        self._ledger = target.with_name(f"{target.name}.ledger")
        self._piece_bytes = min(max(LEAST_PIECE_BYTES, -(-size // PIECES)), MOST_PIECE_BYTES)
        self._counts = self._read_ledger()

    @property
    def saved_bytes(self) -> int:
        return sum(self._counts)

    def gaps(self) -> list[tuple[int, int]]:
        """The start and end of what each unfinished piece lacks."""
        pieces = zip(self._pieces(), self._counts, strict=True)
        return [(piece.start + count, piece.stop) for piece, count in pieces if count < len(piece)]

    def begin(self) -> None:
        self.target.parent.mkdir(parents=True, exist_ok=True)
        draft = self._ledger.with_suffix(".new")
        with draft.open("wb") as ledger:
            ledger.write(_HEADER.pack(self._piece_bytes, _boot()) + b"".join(map(_COUNT.pack, self._counts)))
            ledger.flush()
            os.fsync(ledger.fileno())
        draft.replace(self._ledger)
        self.path.touch()

    def fill(self, offset: int, chunks: Iterable[bytes]) -> None:
        with self.path.open("r+b", buffering=0) as part, self._ledger.open("r+b", buffering=0) as ledger:
            for chunk in chunks:
                while chunk:
                    piece, within = divmod(offset, self._piece_bytes)
                    written = os.pwrite(part.fileno(), chunk[: self._piece_bytes - within], offset)
                    offset, chunk, count = offset + written, chunk[written:], within + written
                    if count > self._counts[piece]:
                        if count == self._piece_bytes or offset == self.size:
                            os.fsync(part.fileno())
                        os.pwrite(ledger.fileno(), _COUNT.pack(count), _HEADER.size + piece * _COUNT.size)
                        self._counts[piece] = count

    def keep(self) -> None:
        self.path.replace(self.target)
        self._ledger.unlink()

    def discard(self) -> None:
        for path in (self.target, self.path, self._ledger):
            path.unlink(missing_ok=True)

    def _pieces(self) -> list[range]:
        starts = range(0, self.size, self._piece_bytes)
        return [range(start, min(start + self._piece_bytes, self.size)) for start in starts]

    def _read_ledger(self) -> list[int]:
        length = self.path.stat().st_size if self.path.exists() else 0
        with contextlib.suppress(FileNotFoundError, struct.error):
            data = self._ledger.read_bytes()
            piece_bytes, boot = _HEADER.unpack_from(data)
            counts = [count for (count,) in _COUNT.iter_unpack(data[_HEADER.size :])]
            if piece_bytes and len(counts) == -(-self.size // piece_bytes):
                self._piece_bytes, same_boot = piece_bytes, boot.rstrip(b"\0") == _boot()
                return [
                    count
                    if count <= min(len(piece), length - piece.start) and (same_boot or count == len(piece))
                    else 0
                    for piece, count in zip(self._pieces(), counts, strict=True)
                ]
        return [0] * len(self._pieces())


def _boot() -> bytes:
    return _BOOT_ID.read_bytes().strip() if _BOOT_ID.exists() else b""
