"""Weights, as ops name them."""

from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from engine.modelfile.header import TensorInfo
from engine.modelfile.mapping import MappedWeights


@dataclass(frozen=True)
class Weight:
    """A tensor, or the same rows of each of its matrices: files fuse matrices that ops take apart."""

    tensor: TensorInfo
    rows: range | None = None

    @property
    def type(self) -> GGMLQuantizationType:
        return self.tensor.type

    @property
    def shape(self) -> tuple[int, ...]:
        whole = self.tensor.shape
        return whole if self.rows is None else (*whole[:-2], len(self.rows), whole[-1])

    @property
    def nbytes(self) -> int:
        return replace(self.tensor, shape=self.shape).nbytes

    def stored(self, mapped: MappedWeights) -> NDArray[np.uint8]:
        whole = mapped.stored(self.tensor)
        return whole if self.rows is None else whole[..., self.rows.start : self.rows.stop, :]


@dataclass(frozen=True)
class Linear:
    """factor * (x times the transpose of matrix) + bias. For a stack of matrices, each has its own factor and bias."""

    matrix: Weight
    factor: Weight | None = None  # NVFP4's second scale
    bias: Weight | None = None

    @property
    def width(self) -> int:
        return self.matrix.shape[-2]

    @property
    def weights(self) -> list[Weight]:
        return [each for each in (self.matrix, self.factor, self.bias) if each]

    def part(self, first: int, end: int) -> "Linear":
        """Some of its outputs, from a fused matrix."""
        rows = range(first, end)
        column = self.bias and Weight(replace(self.bias.tensor, shape=(*self.bias.shape, 1)), rows)
        return Linear(Weight(self.matrix.tensor, rows), self.factor, column)
