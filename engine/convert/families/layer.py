"""The ways in which one layer's weights become GGUF tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from engine.convert.checkpoint import Checkpoint, Rows, Weight
from engine.convert.encoding import Tensor


@dataclass(frozen=True)
class Layer:
    """Each method takes the GGUF name, then the checkpoint's, both without the layer's prefix."""

    checkpoint: Checkpoint
    source_prefix: str
    prefix: str

    def exact(self, name: str, source: str, *shape: int) -> Tensor:
        return Tensor(self.prefix + name, shape, self._take(source, *shape).chunks(), "exact")

    def linear(
        self, name: str, source: str, rows: int, width: int, bias: bool, rotary_head: int | None = None
    ) -> Iterator[Tensor]:
        def chunks(weight: Weight) -> Iterator[Rows]:
            return _pair_halves(weight, rotary_head) if rotary_head else weight.chunks()

        weight = self._take(f"{source}.weight", rows, width)
        yield Tensor(f"{self.prefix}{name}.weight", weight.shape, chunks(weight), "matrix")
        if bias:
            yield Tensor(f"{self.prefix}{name}.bias", (rows,), chunks(self._take(f"{source}.bias", rows)), "exact")

    def experts(self, names: tuple[str, ...], source: str, experts: int, rows: int, width: int) -> Iterator[Tensor]:
        """Splits a stack in which each expert holds its matrices for `names` one after another."""
        stride = len(names) * rows
        weight = self._take(source, experts, stride, width)
        for part, name in enumerate(names):
            starts = range(part * rows, experts * stride, stride)
            chunks = (chunk for start in starts for chunk in weight.chunks(start, start + rows))
            yield Tensor(self.prefix + name, (experts, rows, width), chunks, "matrix")

    def _take(self, source: str, *shape: int) -> Weight:
        return self.checkpoint.take(self.source_prefix + source, *shape)


def _pair_halves(weight: Weight, head_size: int) -> Iterator[Rows]:
    """transformers rotates a head's value i with i + head_size / 2; these GGUF families rotate 2i with 2i + 1."""
    for start in range(0, weight.shape[0], head_size):
        halves = weight.rows(start, start + head_size).reshape(2, head_size // 2, -1)
        yield halves.swapaxes(0, 1).reshape(head_size, -1)
