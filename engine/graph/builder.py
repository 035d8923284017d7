"""Records a forward pass as a Graph, checking each weight that it names against the header."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.errors import MoeboxError
from engine.graph.graph import Graph
from engine.graph.ops import Add, Buffer, Cache, Embed, Matmul, Norm, Op, Select, Weight
from engine.modelfile.metadata import DOWNLOAD_AGAIN
from engine.modelfile.model import ModelFile

MAX_LAYERS = 1024


class Builder:
    """Inside `layers()`, weights are named without their `blk.N.` prefix."""

    def __init__(self, model: ModelFile, architecture: str) -> None:
        self.architecture = architecture
        self.keys = model.metadata.under(architecture)
        self.hidden = self.keys.integer("embedding_length", least=1)
        self.layer: int | None = None
        self._tensors = model.tensors
        self._unused = dict.fromkeys(model.tensors)
        self._ops: list[tuple[Op, int | None]] = []
        self._ids = itertools.count()

    def layers(self) -> Iterator[int]:
        for index in range(self.keys.integer("block_count", least=1, most=MAX_LAYERS)):
            self.layer = index
            yield index
        self.layer = None

    def has(self, name: str) -> bool:
        return self._full_name(name) in self._tensors

    def weight(self, name: str, *shape: int | None) -> Weight:
        """The tensor of this name, which must have this shape. None stands for any size."""
        name = self._full_name(name)
        tensor = self._tensors.get(name)
        if tensor is None:
            raise MoeboxError(f"{self.keys.source} lacks the tensor {name}", DOWNLOAD_AGAIN)
        # Writers differ on whether leading dimensions of 1 are stored.
        padded = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
        extra, found = padded[: -len(shape)], padded[-len(shape) :]
        if set(extra) - {1} or any(want not in (None, size) for want, size in zip(shape, found, strict=True)):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise MoeboxError(
                f"in {self.keys.source}, the tensor {name} has the shape {list(tensor.shape)}, not [{expected}]",
                DOWNLOAD_AGAIN,
            )
        self._unused.pop(name, None)
        return replace(tensor, shape=found)

    def optional(self, name: str, *shape: int | None) -> Weight | None:
        return self.weight(name, *shape) if self.has(name) else None

    def cache(self, heads: int, key_size: int, value_size: int) -> Cache:
        return Cache(next(self._ids), 0, heads, key_size, value_size)

    def emit(self, kind: type[Op], width: int, **fields: Any) -> Buffer:
        out = Buffer(next(self._ids), width)
        self._ops.append((kind(out=out, **fields), self.layer))
        return out

    def embed(self, scale: float = 1.0) -> Buffer:
        return self.emit(Embed, self.hidden, table=self.weight("token_embd.weight", None, self.hidden), scale=scale)

    def norm(self, name: str, x: Buffer, size: int | None = None) -> Buffer:
        weight = self.weight(f"{name}.weight", size or x.width)
        return self.emit(
            Norm, x.width, x=x, weight=weight, epsilon=self.keys.number("attention.layer_norm_rms_epsilon")
        )

    def linear(self, name: str, x: Buffer, width: int | None, scale: float = 1.0) -> Buffer:
        weight = self.weight(f"{name}.weight", width, x.width)
        bias = self.optional(f"{name}.bias", weight.shape[0])
        return self.emit(Matmul, weight.shape[0], x=x, weight=weight, bias=bias, scale=scale)

    def add(self, x: Buffer, y: Buffer, scale: float = 1.0) -> Buffer:
        return self.emit(Add, x.width, x=x, y=y, scale=scale)

    def finish(self) -> Graph:
        if self._unused:
            names = ", ".join(itertools.islice(self._unused, 3))
            raise MoeboxError(
                f"{self.keys.source} has {len(self._unused)} tensors that {self.architecture} does not use ({names})",
                "this variant of the architecture is not supported, so choose another model",
            )
        ops, op_layers = zip(*self._narrow_to_outputs(), strict=True)
        layers = len(set(op_layers) - {None})
        return Graph(self.architecture, layers, self.keys.integer("context_length", least=1), ops, op_layers)

    def _narrow_to_outputs(self) -> Iterator[tuple[Op, int | None]]:
        """After the last op that keeps a cache no token sees another, so only rows with wanted logits go on."""
        split = 1 + max(index for index, (op, _) in enumerate(self._ops) if op.fields_of(Cache))
        yield from self._ops[:split]
        narrowed: dict[Buffer, Buffer] = {}
        for op, layer in self._ops[split:]:
            inputs = op.fields_of(Buffer)
            for x in inputs.values():
                if x not in narrowed:
                    narrowed[x] = Buffer(next(self._ids), x.width, per_output=True)
                    yield Select(narrowed[x], x), layer
            narrowed[op.out] = replace(op.out, per_output=True)
            yield replace(op, out=narrowed[op.out], **{name: narrowed[x] for name, x in inputs.items()}), layer

    def _full_name(self, name: str) -> str:
        return name if self.layer is None else f"blk.{self.layer}.{name}"
