"""Llama, the many dense models saved as it, and Mistral's models, which GGUF files call by its name."""

from collections.abc import Iterator

from engine.convert.encoding import Tensor
from engine.convert.families.fields import CountOrZero, Positive
from engine.convert.families.layer import Layer
from engine.convert.families.mixture import Mixture
from engine.convert.families.window import Windowed


class _Llama(Windowed):
    architecture = "llama"
    pairs_halves = True

    mlp_bias: bool = False

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        yield from layer.mlp("", "mlp", self.intermediate_size, self.hidden_size, self.mlp_bias)


class Llama(_Llama):
    def slides(self, index: int) -> bool:
        return False


class Mistral(_Llama):
    sliding_window: CountOrZero | None = 4096


class Mixtral(_Llama, Mixture):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6

    def slides(self, index: int) -> bool:
        return True

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        source = "mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe"
        sizes = self.num_experts, self.intermediate_size, self.hidden_size
        yield from layer.routed(source, *sizes, projections=("w1", "w3", "w2"))
