"""Learns from the kernel which files have been written to, wherever they are moved and however many there are."""

import contextlib
import ctypes
import os
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path

IN_MODIFY = 2
_EVENT = struct.Struct("iI8x")  # its watch and its kind; one on a file carries no name
_libc = ctypes.CDLL(None)


class WriteWatch:
    """It does not see what another machine writes to a network share."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._events: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events >= 0:
            weakref.finalize(self, os.close, self._events)
        watches = (_libc.inotify_add_watch(self._events, os.fsencode(path), IN_MODIFY) for path in paths)
        self._paths = dict(zip(watches, paths, strict=True))
        self.sees_all = -1 not in self._paths  # a user may have only so many watches
        self._written: frozenset[Path] = frozenset()

    def written(self) -> frozenset[Path]:
        with contextlib.suppress(OSError):  # there are no more events
            while data := os.read(self._events, 256 * _EVENT.size):
                events = _EVENT.iter_unpack(data)
                self._written |= {self._paths[watch] for watch, kind in events if kind & IN_MODIFY}
        return self._written
