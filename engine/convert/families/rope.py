"""RoPE's settings in a config.json, and their GGUF form."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import Field

from engine.convert.documents import Document
from engine.convert.encoding import Tensor

Positive = Annotated[float, Field(gt=0, lt=1e38)]  # stored as F32


class PlainRope(Document):
    rope_type: Literal["default"]
    rope_theta: Positive
    partial_rotary_factor: Literal[1] = 1

    def add_keys(self, header: GGUFWriter) -> None:
        header.add_rope_freq_base(self.rope_theta)

    def tensors(self, head_size: int) -> Iterator[Tensor]:
        yield from ()


class LinearRope(PlainRope):
    rope_type: Literal["linear"]  # type: ignore[assignment]
    factor: Positive

    def add_keys(self, header: GGUFWriter) -> None:
        super().add_keys(header)
        header.add_rope_scaling_type(RopeScalingType.LINEAR)
        header.add_rope_scaling_factor(self.factor)


class Llama3Rope(PlainRope):
    rope_type: Literal["llama3"]  # type: ignore[assignment]
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def tensors(self, head_size: int) -> Iterator[Tensor]:
        """Each frequency's divisor: `factor` if it turns few times in the original context, 1 if many, else a blend."""
        frequencies = self.rope_theta ** (-np.arange(0, head_size, 2) / head_size)
        turns = self.original_max_position_embeddings * frequencies / math.tau
        kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (1 / self.factor, 1))
        yield Tensor("rope_freqs.weight", kept.shape, iter([(1 / kept).astype(np.float32)]), "exact")


Rope = Annotated[PlainRope | LinearRope | Llama3Rope, Field(discriminator="rope_type")]


def gather_rope(config: dict[str, Any]) -> Any:
    """transformers 5 keeps these settings in `rope_parameters`; earlier versions spread them over several keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
    } | given
