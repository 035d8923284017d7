"""Misuses of the native module that a sanitizer must report. `test_sanitizers.py` gives each a process."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from engine.backends.cpu import _native, selfcheck
from engine.backends.cpu.backend import CpuBackend
from engine.backends.cpu.weights import HostWeights
from engine.backends.step import Segment
from engine.units import MIB
from tests.support.engines import load, planned
from tests.support.models import tiny_gguf


def a_row_past_a_tensor():
    model, graph, plan = planned(tiny_gguf("granitemoe", "Q8_0"))
    stored = HostWeights(model, graph, plan).stored(graph.tensors[0])
    longer = np.lib.stride_tricks.as_strided(stored, (len(stored) + 1, stored.shape[1]))
    selfcheck.multiply(_native.Kernels(plan.isa), longer, Type.Q8_0, np.ones((1, graph.tensors[0].shape[1]), "f4"))


def a_row_past_the_steps():
    backend, _ = load(tiny_gguf("granitemoe"))
    CpuBackend.run_stages(backend, [Segment([1], 0, [[0]])], 0, 0)
    backend._program.run([([1, 2], 0, [[0]], 1)], 0, 1)


def a_byte_past_a_piece_of_scratch():
    backend, _ = load(tiny_gguf("granitemoe"))
    bytes(backend._scratch[0])


def misaligned_floats():
    x = np.ndarray((1, 32), np.float32, np.zeros(129, np.uint8), offset=1)
    selfcheck.multiply(_native.Kernels("portable"), np.zeros((1, 34), np.uint8), Type.Q8_0, x)


def two_tasks_with_one_target():
    backend, _ = load(tiny_gguf("granitemoe"), threads=4)
    handoff, memory = _native.Handoff(backend._program), np.zeros((2, MIB // 4), np.uint8)
    for _ in range(100):
        handoff.copy([(memory[0].ctypes.data, memory[1].ctypes.data, len(memory[0]))] * 64)
