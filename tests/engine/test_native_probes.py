"""The native halves of the hardware probe."""

import math

import numpy as np

from engine.backends.cpu import _native
from engine.units import MIB
from tests.support.engines import ISAS


def test_bandwidth_is_measured_on_memory_of_any_size():
    assert 0 < _native.read_bandwidth(np.ones(5 * MIB + 3, np.uint8), 3, []) < math.inf


def test_arithmetic_is_measured_on_several_threads():
    assert 0 < _native.int8_throughput(ISAS[0], 2, []) < math.inf
