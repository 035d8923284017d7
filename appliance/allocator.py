"""Keeps the idle daemon small."""

import ctypes

M_MMAP_THRESHOLD = -3  # as in glibc's malloc.h
LARGE_BYTES = 256 << 10


def give_back_large_blocks() -> None:
    """Left alone, glibc learns to keep blocks as large as a model's header, in an arena for each thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
