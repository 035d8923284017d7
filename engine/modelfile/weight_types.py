"""The tensor types that the engine runs."""

from collections.abc import Iterable

from gguf import GGMLQuantizationType

from engine.errors import MoeboxError
from engine.modelfile.header import TensorInfo

FLOAT_TYPES = tuple(GGMLQuantizationType[name] for name in ("F32", "F16", "BF16"))
BLOCK_TYPES = tuple(GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"))
WEIGHT_TYPES = FLOAT_TYPES + BLOCK_TYPES


def require_runnable(tensors: Iterable[TensorInfo], source: str) -> None:
    for tensor in tensors:
        if tensor.type not in WEIGHT_TYPES:
            raise MoeboxError(
                f"in {source}, the tensor {tensor.name} has the type {tensor.type.name}, which is not supported",
                f"choose a quant made of {', '.join(kind.name for kind in WEIGHT_TYPES)}",
            )
