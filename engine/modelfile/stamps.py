"""Tells what has become of a model's file since it was opened."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from engine.errors import MoeboxError

# A mapping keeps a file that is deleted or replaced, but shows what is written over it.
Change = Literal["deleted or moved", "replaced", "written over"]


class FileChanged(MoeboxError):
    """The weights are no longer those that were loaded."""

    def __init__(self, path: Path, how: str) -> None:
        super().__init__(
            f"{path} {how} while it was in use",
            "start the model again once the file is whole. To change a file in use, write a new one and rename it",
        )


@dataclass(frozen=True)
class Stamp:
    path: Path
    inode: int | None = None  # None where there is no file
    written_ns: int = 0
    size: int = 0

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        try:
            stat = path.stat()
        except OSError:
            return cls(path)
        return cls(path, stat.st_ino, stat.st_mtime_ns, stat.st_size)

    def change(self) -> Change | None:
        now = Stamp.of(self.path)
        if now.inode != self.inode:
            return "deleted or moved" if now.inode is None else "replaced"
        return None if now.written_ns == self.written_ns else "written over"
