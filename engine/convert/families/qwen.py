"""Qwen2 and Qwen3, dense and with experts. Qwen2 has biases on Q, K and V; Qwen3 norms each head of Q and K."""

from collections.abc import Iterator
from typing import Literal

from gguf import GGUFWriter

from engine.convert.encoding import Tensor
from engine.convert.families.fields import Count, CountOrZero
from engine.convert.families.layer import Layer
from engine.convert.families.mixture import Mixture
from engine.convert.families.window import Windowed


class _Qwen(Windowed):
    max_position_embeddings: Count = 32768
    sliding_window: CountOrZero | None = 4096
    use_sliding_window: bool = False
    max_window_layers: CountOrZero = 28

    def slides(self, index: int) -> bool:
        return super().slides(index) if self.layer_types else index >= self.max_window_layers


class Qwen2(_Qwen):
    architecture = "qwen2"

    qkv_bias: bool = True

    def attention(self, layer: Layer) -> Iterator[Tensor]:
        yield from self.projections(layer, self.qkv_bias, output_bias=False)


class Qwen3(_Qwen):
    architecture = "qwen3"

    head_dim: Count | None = 128

    def attention(self, layer: Layer) -> Iterator[Tensor]:
        yield from super().attention(layer)
        yield from self.head_norms(layer)


class _QwenMixture(Mixture):
    moe_intermediate_size: Count
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] = ()

    def add_keys(self, header: GGUFWriter) -> None:
        super().add_keys(header)
        header.add_expert_feed_forward_length(self.moe_intermediate_size)

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        yield from layer.routed("mlp", self.num_experts, self.moe_intermediate_size, self.hidden_size)


class SharedMixture(_QwenMixture):
    """With a shared expert, which has a gate of its own."""

    shared_expert_intermediate_size: Count

    def add_keys(self, header: GGUFWriter) -> None:
        super().add_keys(header)
        header.add_expert_shared_feed_forward_length(self.shared_expert_intermediate_size)

    def feed_forward(self, layer: Layer) -> Iterator[Tensor]:
        yield from super().feed_forward(layer)
        gate = layer.take("mlp.shared_expert_gate.weight", 1, self.hidden_size)
        yield layer.tensor("ffn_gate_inp_shexp.weight", gate.chunks(), self.hidden_size, role="exact")
        yield from layer.mlp("_shexp", "mlp.shared_expert", self.shared_expert_intermediate_size, self.hidden_size)


class Qwen2Moe(Qwen2, SharedMixture):
    architecture = "qwen2moe"

    norm_topk_prob: Literal[False] = False

    def slides(self, index: int) -> bool:
        return super().slides(index) if self.layer_types else index < self.max_window_layers and index % 2 == 0


class Qwen3Moe(Qwen3, _QwenMixture):
    architecture = "qwen3moe"

    head_dim: Count | None = None
    norm_topk_prob: Literal[True]

    def slides(self, index: int) -> bool:
        return True
