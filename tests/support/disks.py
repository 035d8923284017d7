"""Small real disks, which fill and turn read-only."""

import contextlib
import errno
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from engine.units import MIB
from tests.support import needs


def snapshot(folder):
    """All that a write of any kind would change."""

    def described(path):
        stat = path.lstat()
        return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, path.is_file() and path.read_bytes()

    return {path: described(path) for path in (folder, *folder.rglob("*"))}


@contextlib.contextmanager
def mounted(target, *arguments):
    command = [needs.program("mount", "apt-get install mount"), *arguments, target]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        needs.missing(f"a disk cannot be mounted: {done.stderr}")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", target], check=True)


def read_only(folder):
    """By a mount on top, since the kernel will not remount a disk that has a file open for writing."""
    return mounted(folder, "--bind", "-o", "ro", folder)


@dataclass(frozen=True)
class Disk:
    path: Path

    @property
    def free_bytes(self):
        stat = os.statvfs(self.path)
        return stat.f_bavail * stat.f_frsize

    def fill(self, leaving=0):
        """To the last byte, as another program's log would."""
        with (self.path / "filler").open("ab", buffering=0) as filler:
            for size in (MIB, 4096, 1):
                with pytest.raises(OSError) as refusal:
                    while True:
                        filler.write(bytes(size))
                assert refusal.value.errno == errno.ENOSPC
                os.fsync(filler.fileno())
            filler.truncate(filler.tell() - leaving)

    def clear(self):
        (self.path / "filler").unlink()


@contextlib.contextmanager
def small_disk(folder, kind="tmpfs", mib=32):
    folder.mkdir()
    source = ("-t", "tmpfs", "-o", f"size={mib}m", "tmpfs")
    if kind != "tmpfs":
        with (image := folder.with_suffix(".img")).open("wb") as file:
            file.truncate(mib * MIB)
        subprocess.run(
            [needs.program(f"mkfs.{kind}", "apt-get install e2fsprogs btrfs-progs"), "-q", image], check=True
        )
        source = ("-o", "loop", image)
    with mounted(folder, *source):
        yield Disk(folder)
