"""Llama, and the many dense models saved as it."""

from collections.abc import Iterator

from engine.convert.encoding import Tensor
from engine.convert.families.decoder import Decoder
from engine.convert.families.layer import Layer


class Llama(Decoder):
    architecture = "llama"

    mlp_bias: bool = False

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        inner, width = self.intermediate_size, self.hidden_size
        yield from layer.linear("ffn_gate", "mlp.gate_proj", inner, width, self.mlp_bias)
        yield from layer.linear("ffn_up", "mlp.up_proj", inner, width, self.mlp_bias)
        yield from layer.linear("ffn_down", "mlp.down_proj", width, inner, self.mlp_bias)
