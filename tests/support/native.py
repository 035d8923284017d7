"""Kernels for any instruction set: native where this CPU has it, else emulated. And small C++ programs, built once."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import pytest

from engine.backends.cpu import _native
from engine.modelfile.weight_types import lookup_tables
from tests.support import needs
from tests.support.models import _cache

NATIVE, TESTS = Path(__file__).parents[2] / "engine/native", Path(__file__).parents[1] / "native"
# The file that makes each, and the function.
X86 = {
    "avx2-vnni": ("avx2_vnni", "avx2_vnni_kernels"),
    "avx512-bw": ("avx512", "avx512_kernels"),
    "avx512-vnni": ("avx512_vnni", "avx512_vnni_kernels"),
    "amx-int8": ("avx512_vnni", "amx_kernels"),
}
HERE = _native.available_kernels()
EMULATED = [f"{name}-emulated" for name in X86 if name not in HERE and "avx2-fma" in HERE]
KERNELS = [*HERE, *EMULATED]

_Kernels = _native.Kernels


def marks(name):
    return [pytest.mark.slow, pytest.mark.xdist_group("emulated x86")] if name in EMULATED else []


def kernels(name):
    if name not in EMULATED:
        return _Kernels(name)
    file, maker = X86[name.removesuffix("-emulated")]
    makers = [each for its_file, each in X86.values() if its_file == file]
    table = _Kernels("portable")
    _library(file, *makers).fill_kernels(ctypes.c_void_p(table.address), lookup_tables(), makers.index(maker))
    return table


def build(name, *arguments, compiler="g++"):
    """The result is kept for as long as no native source changes."""
    digest = hashlib.sha256(repr(arguments).encode())
    for path in sorted(path for folder in (NATIVE, TESTS) for path in folder.rglob("*.*")):
        digest.update(path.read_bytes())
    target = _cache() / f"{name}-{digest.hexdigest()[:16]}"
    if not target.exists():
        partial = target.with_suffix(".part")
        subprocess.run([compiler, "-std=gnu++20", f"-I{NATIVE}", *arguments, "-o", partial], check=True)
        partial.rename(target)
    return target


@functools.cache
def _library(file, *makers):
    if not Path("/usr/include/simde").is_dir():
        needs.missing("SIMDe is not installed: apt-get install libsimde-dev")
    flags = ["-Og", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-shared", "-fPIC", "-fno-gnu-unique"]
    flags += os.environ.get("MOEBOX_TEST_CXXFLAGS", "").split()  # a sanitizer's, where one is loaded
    flags += [f"-DMAKERS={','.join(f'moebox::{each}' for each in makers)}", "-include", TESTS / "emulated_x86.h"]
    return ctypes.CDLL(
        build(file, *flags, "-include", NATIVE / f"kernels/x86/{file}.cpp", TESTS / "export_kernels.cpp")
    )
