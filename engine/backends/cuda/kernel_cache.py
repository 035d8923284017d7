"""Compiled kernels on disk, so that only a model's first start waits for the compiler.

A file is the SHA-256 of the rest, a line of JSON with the symbols, and the image. One that is damaged is made again.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine.backends.cuda.device import Kernel
from engine.backends.cuda.nvrtc import OPTIONS, Cubin, Nvrtc
from engine.backends.cuda.source import TABLES, by_file, has_tables, whole_source

DIGEST_BYTES = 32
MOST_COMPILERS = 4  # each takes a few hundred MiB

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    if folder := os.environ.get("MOEBOX_KERNEL_CACHE"):
        return Path(folder)
    caches = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME") or tempfile.gettempdir(), ".cache")
    return Path(caches, "moebox", "kernels")


def build(nvrtc: Nvrtc, kernels: Iterable[Kernel], capability: tuple[int, int], folder: Path) -> dict[str, Cubin]:
    """A module for each file."""
    files = by_file(kernels)

    def module(file: str) -> Cubin:
        source = whole_source(file)
        return cached_cubin(nvrtc, source, files[file] + [TABLES] * has_tables(source), capability, folder)

    with ThreadPoolExecutor(min(MOST_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(files, pool.map(module, files), strict=True))


def cached_cubin(nvrtc: Nvrtc, source: str, names: Sequence[str], capability: tuple[int, int], folder: Path) -> Cubin:
    key = json.dumps([nvrtc.version, nvrtc.target(capability), OPTIONS, names, source])
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    if not (cubin := _read(path)):
        cubin = nvrtc.compile(source, names, capability)
        _write(path, cubin)
    return cubin


def _read(path: Path) -> Cubin | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, body = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return None
    symbols, _, image = body.partition(b"\n")
    return Cubin(image, json.loads(symbols))


def _write(path: Path, cubin: Cubin) -> None:
    """Two workers that write at once write the same bytes, and a reader that comes between finds the file damaged."""
    body = json.dumps(cubin.symbols).encode() + b"\n" + cubin.image
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(body).digest() + body)
    except OSError as error:
        log.warning("cannot keep compiled kernels in %s (%s), so each start compiles them", path.parent, error.strerror)
