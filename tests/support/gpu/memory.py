"""An emulated card's memory. Each piece lies between guards, and starts as NaN bytes."""

import bisect
import ctypes
import mmap
import sys

import numpy as np

from engine.backends.cuda.device import GpuError
from engine.layout.cuda_scratch import ALIGNMENT
from engine.units import round_up
from tests.support.gpu.modules import guard

ADDRESS_SPACE, GUARD_BYTES = 1 << 36, 4096
MAP_NORESERVE = 0x4000


class Memory:
    _reachable = None  # that of the card at work: the others' is unmapped meanwhile, as there is no peer access

    def __init__(self):
        self._map = mmap.mmap(-1, ADDRESS_SPACE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._base = self._bytes.ctypes.data
        self._starts, self._ends = [self._base], [self._base]
        guard(self._base, GUARD_BYTES)

    def take(self, nbytes):
        start = round_up(self._ends[-1], ALIGNMENT) + GUARD_BYTES
        self._starts.append(start)
        self._ends.append(start + nbytes)
        guard(start + nbytes, round_up(nbytes, ALIGNMENT) - nbytes + GUARD_BYTES)
        self.view(start, nbytes)[:] = 0xFF
        return start

    def view(self, address, nbytes):
        self.require(address, nbytes)
        self.enter()
        return self._bytes[address - self._base :][:nbytes]

    def require(self, address, nbytes):
        piece = bisect.bisect(self._starts, address) - 1
        if piece < 0 or address + nbytes > self._ends[piece]:
            raise GpuError(f"{nbytes} bytes at {address:#x} are not within one buffer of this card", "mend the caller")

    def enter(self):
        if Memory._reachable is not self:
            if Memory._reachable:
                Memory._reachable._protect(0)
            self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
            Memory._reachable = self

    def free(self):
        guard(self._base, round_up(self._ends[-1], ALIGNMENT) + GUARD_BYTES - self._base, on=False)
        self._map.madvise(mmap.MADV_DONTNEED)
        self._starts, self._ends = [self._base], [self._base]

    def __del__(self, is_finalizing=sys.is_finalizing):
        if not is_finalizing():
            self.free()  # whatever is mapped here next must not meet the guards

    def _protect(self, access):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(self._base), ctypes.c_size_t(ADDRESS_SPACE), access)
