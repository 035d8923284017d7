"""A pytest plugin that runs ordinary tests on the sanitized module that MOEBOX_TEST_NATIVE names.

In a mapped file or an arena an overrun lands in a neighbour, where no sanitizer sees it. So here each tensor, node's
part, buffer, cache and scratch is a mapping of its own that ends at a page which cannot be touched. That also stops the
masked loads and gathers that the compiler does not instrument. AddressSanitizer guards the other end too, and the rows
of a buffer that the step does not have.
"""

import ctypes
import importlib.util
import mmap
import os
import sys
import weakref

import numpy as np

MODULE = "engine.backends.cpu._native"
libc = ctypes.CDLL(None)


def poison(array, on=True):
    if change := getattr(libc, f"__asan_{'' if on else 'un'}poison_memory_region", None):
        change(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))


def fenced(shape, kind=np.uint8):
    """An array of zeros."""
    nbytes = int(np.prod(shape)) * np.dtype(kind).itemsize
    end = (nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, end + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(mapping, np.uint8)
    assert not libc.mprotect(ctypes.c_void_p(whole.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0)
    poison(whole[: end - nbytes])
    weakref.finalize(whole, poison, np.frombuffer(mapping, np.uint8), False)  # for whatever is mapped here next
    return whole[end - nbytes : end].view(kind).reshape(shape)


def fenced_copy(array):
    copy = fenced(array.shape, array.dtype)
    copy[...] = array
    return copy


def _after(owner, name, change):
    """Passes each result of a method through change(self, result, *arguments)."""
    method = getattr(owner, name)
    setattr(owner, name, lambda self, *arguments: change(self, method(self, *arguments), *arguments))


def _fence(self, array, key):
    copies = vars(self).setdefault("fenced", {})
    if key not in copies:
        copies[key] = fenced_copy(array)
    return copies[key]


def _fence_parts(weights, *_):
    for parts in weights._held.values():
        parts[:] = [fenced(part.shape) for part in parts]


def install():
    spec = importlib.util.spec_from_file_location(MODULE, os.environ["MOEBOX_TEST_NATIVE"])
    sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[MODULE])
    del os.environ["LD_PRELOAD"]  # compilers and other children have no use for it

    from engine.backends.cpu import backend, operands, selfcheck
    from engine.backends.cpu.weights import HostWeights

    def scratch(size):
        return fenced(-(-size // 64) * 64)

    backend.allocate = backend.reserve = selfcheck.allocate = scratch
    operands.allocate_striped = lambda size, nodes: fenced(size)
    _after(HostWeights, "stored", _fence)
    _after(HostWeights, "_lay_out", _fence_parts)
    _after(operands.Operands, "rows", _fence)
    run_stages = backend.CpuBackend.run_stages

    def run_on_the_steps_rows(self, segments, first, end):
        counts = sum(len(each.tokens) for each in segments), sum(each.outputs for each in segments)
        if counts != getattr(self, "counts", None):
            self.counts = counts
            for buffer, rows in self.operands.fenced.items():
                poison(rows)
                poison(rows[: counts[buffer.per_output]], False)
        return run_stages(self, segments, first, end)

    backend.CpuBackend.run_stages = run_on_the_steps_rows


install()
