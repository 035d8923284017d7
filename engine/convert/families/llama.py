"""Llama, the many dense models saved as it, and Mistral's models, which GGUF files call by its name."""

from collections.abc import Iterator

from engine.convert.checkpoint import Checkpoint
from engine.convert.encoding import Tensor
from engine.convert.families.decoder import Decoder
from engine.convert.families.fields import Count, Positive
from engine.convert.families.layer import Layer
from engine.convert.families.mixture import Mixture


class Llama(Decoder):
    architecture = "llama"
    pairs_halves = True

    mlp_bias: bool = False

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        yield from layer.mlp("", "mlp", self.intermediate_size, self.hidden_size, self.mlp_bias)


class Mistral(Llama):
    sliding_window: Count | None = 4096

    @property
    def context(self) -> int:
        """A `llama` file has no window, which makes no difference until the context is longer than it."""
        return min(super().context, self.sliding_window or super().context)

    def leave_out(self, checkpoint: Checkpoint) -> Iterator[str]:
        if self.context < super().context:
            yield f"the context is {self.context:,} tokens: past that the model's window slides, which is left out"


class Mixtral(Mistral, Mixture):
    sliding_window: Count | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        source = "mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe"
        sizes = self.num_experts, self.intermediate_size, self.hidden_size
        yield from layer.routed(source, *sizes, projections=("w1", "w3", "w2"))
