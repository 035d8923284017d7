"""GLM-4.5 and later: DeepSeek V3's experts behind grouped-query attention, with RoPE on a part of each head."""

from collections.abc import Iterator
from typing import Literal

from engine.convert.encoding import Tensor
from engine.convert.families.fields import Positive
from engine.convert.families.layer import Layer
from engine.convert.families.mixture import GroupedMixture


class Glm4Moe(GroupedMixture):
    architecture = "glm4moe"
    ffn_norm = "post_attention_norm"

    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Positive = 0.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_qk_norm: bool = False

    @property
    def rotated(self) -> int:
        return int(self.head_size * self.partial_rotary_factor)

    def attention(self, layer: Layer) -> Iterator[Tensor]:
        yield from self.projections(layer, self.attention_bias, output_bias=False)
        if self.use_qk_norm:
            yield from self.head_norms(layer)
