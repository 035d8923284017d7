"""Keeps the idle daemon small."""

import ctypes

M_MMAP_THRESHOLD, M_ARENA_MAX = -3, -8  # as in glibc's malloc.h
LARGE_BYTES = 256 << 10


def give_back_large_blocks() -> None:
    """Left alone, glibc learns to keep blocks as large as a model's header, in an arena for each thread.

    What one arena has free is of no use to the threads of another, so the daemon would grow for hours. Python runs one
    thread at a time, so a single arena makes none wait.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
        mallopt(M_ARENA_MAX, 1)
