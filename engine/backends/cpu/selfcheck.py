"""A kernel earns trust at load, by agreeing with the portable one on a slice of the real weights."""

import numpy as np
from gguf import GGMLQuantizationType

from engine.backends.cpu import _native
from engine.backends.cpu.memory import Bytes, allocate
from engine.backends.cpu.operands import Floats
from engine.graph.graph import Graph
from engine.modelfile.mapping import MappedWeights
from engine.settings import Isa
from engine.units import MIB

ROWS = 40
TOKEN_COUNTS = (1, 3, 9)  # one for decode, a few for a batch, and enough for the tiled kernel
TOLERANCE = 2e-3  # of the largest result; the kernels may round an activation that lies on a tie differently


def trusted_kernels(isa: Isa, graph: Graph, weights: MappedWeights) -> tuple[_native.Kernels, list[str]]:
    """The kernels of `isa`, with the portable one in place of any that disagrees with it, and a note for each such."""
    kernels, portable = _native.Kernels(isa), _native.Kernels("portable")
    notes = {}
    generator = np.random.default_rng(0)
    for weight in {(each.type, each.shape[-1]): each for each in graph.tensors if len(each.shape) > 1}.values():
        stored = weights.stored(weight)
        rows = stored.reshape(-1, stored.shape[-1])[:ROWS]
        for tokens in TOKEN_COUNTS:
            x = generator.standard_normal((tokens, weight.shape[-1]), np.float32)
            expected, found = multiply(portable, rows, weight.type, x), multiply(kernels, rows, weight.type, x)
            # Weights that hold NaN are no fault of the kernel; the request that meets them fails and says so.
            if np.isfinite(expected).all() and not np.abs(found - expected).max() <= TOLERANCE * np.abs(expected).max():
                kernels.adopt(weight.type, portable)
                notes[weight.type] = (
                    f"The {isa} kernel for {weight.type.name} gave wrong results on {weight.name}, "
                    "so the slower portable kernel runs in its place."
                )
    return kernels, list(notes.values())


def multiply(kernels: _native.Kernels, stored: Bytes, kind: GGMLQuantizationType, x: Floats) -> Floats:
    """x times the transpose of the stored matrix, by a program of one op."""
    out = np.empty((len(x), len(stored)), np.float32)
    shared, own = allocate(MIB + 2 * x.nbytes), allocate(MIB + 4 * x.shape[1])
    program = _native.Program(kernels, 1, [], _native.Limits(len(x), 0, 1, []), shared, own)
    projection = _native.Projection(_native.Buffer(out, False), _native.Matrix(stored[None], kind), 1.0)
    program.append(_native.Matmuls(_native.Buffer(x, False), [projection]))
    program.run([([0] * len(x), 0, [], 0)], 0, 1)
    return out
