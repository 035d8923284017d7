"""The native halves of the hardware probe, and the rates that are made of their times."""

import mmap
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from engine.backends.cpu import _native
from engine.measure import core_rates
from engine.units import MIB
from tests.support.engines import ISAS

SIZE = 5 * MIB + 3


def decode_bandwidth(memory, threads, cpus):
    return _native.decode_bandwidth(_native.Kernels(ISAS[0]), memory, threads, cpus)


@pytest.mark.parametrize("measure", [_native.read_bandwidth, decode_bandwidth])
def test_bandwidth_is_measured_by_reading_every_page_and_writing_none(measure):
    memory = np.frombuffer(mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)

    def mapped_pages():
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            pagemap.seek(memory.ctypes.data // mmap.PAGESIZE * 8)
            return np.frombuffer(pagemap.read((SIZE - 256 * 1024) // mmap.PAGESIZE * 8), np.uint64) >> np.uint64(63)

    assert not mapped_pages().any()
    measure(memory, 3, [])
    assert mapped_pages().all()


def test_arithmetic_is_measured_only_with_a_place_for_each_thread():
    with pytest.raises(ValueError, match="a CPU for each thread"):
        _native.int8_throughput(ISAS[0], 2, [[0]])


def test_two_products_tell_unpacking_from_multiplying():
    weights = core_rates.ROWS * core_rates.COLUMNS
    some, many = (2 * weights / 8e9 + tokens * 2 * weights / 400e9 for tokens in (16, 128))
    rates = core_rates.type_rates(GGMLQuantizationType.F16, 48 * 4096 / 30e9, some, many)
    assert (rates.decode_gbps, rates.unpack_gbps, rates.gops) == (30, 8, 400)


def test_a_pause_in_the_shorter_product_leaves_the_rates_positive_and_bounded():
    rates = core_rates.type_rates(GGMLQuantizationType.F16, 1e-5, some=2e-3, many=1e-3)
    assert rates.unpack_gbps > 1 and 268 <= rates.gops <= 4 * 269
