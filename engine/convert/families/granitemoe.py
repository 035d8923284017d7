"""IBM's Granite MoE: Llama's attention, routed experts and four multipliers."""

from collections.abc import Iterator

from gguf import GGUFWriter

from engine.convert.encoding import Tensor
from engine.convert.families.decoder import Count, Decoder
from engine.convert.families.layer import Layer
from engine.convert.families.rope import Positive


class GraniteMoe(Decoder):
    architecture = "granitemoe"

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def add_keys(self, header: GGUFWriter) -> None:
        super().add_keys(header)
        header.add_expert_count(self.num_local_experts)
        header.add_expert_used_count(self.num_experts_per_tok)
        header.add_attention_scale(self.attention_multiplier)
        header.add_embedding_scale(self.embedding_multiplier)
        header.add_residual_scale(self.residual_multiplier)
        header.add_logit_scale(self.logits_scaling)

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        experts, inner, width = self.num_local_experts, self.intermediate_size, self.hidden_size
        yield layer.exact("ffn_gate_inp.weight", "block_sparse_moe.router.layer.weight", experts, width)
        gate_and_up, down = ("ffn_gate_exps.weight", "ffn_up_exps.weight"), ("ffn_down_exps.weight",)
        yield from layer.experts(gate_and_up, "block_sparse_moe.input_linear.weight", experts, inner, width)
        yield from layer.experts(down, "block_sparse_moe.output_linear.weight", experts, width, inner)
