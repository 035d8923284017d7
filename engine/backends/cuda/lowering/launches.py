"""Makes a launch from the names of its fields. Each kernel takes one struct, whose layout is read from its source."""

import ctypes
import functools
import re
from typing import Any

from engine.backends.cuda.device import Gemm, Kernel, Launch
from engine.backends.cuda.source import whole_source
from engine.layout.constants import DECLARED

Work = Launch | Gemm
Fields = dict[str, Any]  # a struct within a struct is a dict too, an array is a list, and what is left out is 0

WARP, ROW_THREADS = DECLARED["kWarp"], DECLARED["kRowThreads"]
NUMBERS = {"int": ctypes.c_int, "float": ctypes.c_float}
DECLARATION = re.compile(r"^(.+\*|\w+) (\w+(?:, \w+)*)(?:\[(\w+)\])?$")


def launch(file: str, name: str, grid: tuple[int, ...], threads: int, fields: Fields, shared_bytes: int = 0) -> Launch:
    kernel, kind = _kernel(file, name)
    return Launch(kernel, grid, (threads,), (_filled(kind, fields),), shared_bytes)


def by_column(file: str, name: str, rows: int, columns: int, fields: Fields) -> Launch:
    """A thread for each column of each row."""
    threads = threads_for(columns)
    return launch(file, name, (rows, blocks(columns, threads)), threads, fields)


def blocks(count: int, each: int) -> int:
    return -(-count // each)


def threads_for(count: int, most: int = ROW_THREADS) -> int:
    return min(blocks(count, WARP) * WARP, most)


@functools.cache
def _kernel(file: str, name: str) -> tuple[Kernel, Any]:
    """Names in the template's arguments are capitalised, and are the project's own."""
    [struct] = re.findall(rf"__global__ [^;{{]*\b{name.partition('<')[0]}\(const (\w+) a\)", whole_source(file))
    return Kernel(file, "moebox::" + re.sub(r"\b(?=k?[A-Z])", "moebox::", name)), _struct(file, struct)


@functools.cache
def _struct(file: str, name: str) -> Any:
    [body] = re.findall(rf"^struct {name} {{(.*?)^}};", whole_source(file), re.DOTALL | re.MULTILINE)
    fields = []
    for declaration in re.sub("//.*", "", body).split(";")[:-1]:
        [(spelt, names, length)] = DECLARATION.findall(declaration.strip())
        kind: Any = ctypes.c_uint64 if "*" in spelt else NUMBERS.get(spelt) or _struct(file, spelt)
        fields += [(each, kind * int(DECLARED.get(length, length)) if length else kind) for each in names.split(", ")]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": (), "kinds": dict(fields)})


def _filled(kind: Any, value: Any) -> Any:
    if isinstance(value, list):
        return kind(*(_filled(kind._type_, each) for each in value))
    if isinstance(value, dict):
        return kind(**{name: _filled(kind.kinds[name], each) for name, each in value.items()})
    return value
