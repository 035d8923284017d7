"""IBM's Granite MoE: Llama's attention, routed experts and four multipliers."""

from collections.abc import Iterator

from gguf import GGUFWriter

from engine.convert.encoding import Tensor
from engine.convert.families.fields import Positive
from engine.convert.families.layer import Layer
from engine.convert.families.mixture import Mixture


class GraniteMoe(Mixture):
    architecture = "granitemoe"
    pairs_halves = True

    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def add_keys(self, header: GGUFWriter) -> None:
        super().add_keys(header)
        header.add_attention_scale(self.attention_multiplier)
        header.add_embedding_scale(self.embedding_multiplier)
        header.add_residual_scale(self.residual_multiplier)
        header.add_logit_scale(self.logits_scaling)

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        count, inner, width = self.num_experts, self.intermediate_size, self.hidden_size
        gate_and_up, down = "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
        yield layer.exact("ffn_gate_inp.weight", "block_sparse_moe.router.layer.weight", count, width)
        yield from layer.fused_experts(gate_and_up, down, count, inner, width)
