"""What the families share: a pre-norm decoder with grouped-query attention, under transformers' names."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from gguf import GGUFWriter
from pydantic import BeforeValidator, Field, model_validator

from engine.convert.checkpoint import Checkpoint, Weight
from engine.convert.documents import Document
from engine.convert.encoding import Tensor
from engine.convert.families.layer import Layer
from engine.convert.families.rope import Positive, Rope, gather_rope
from engine.errors import MoeboxError

Count = Annotated[int, Field(gt=0, lt=2**31)]
TokenIds = Annotated[tuple[int, ...], BeforeValidator(lambda it: it if isinstance(it, list) else [it])]


class Decoder(Document):
    """The fields, and their defaults, are those of config.json."""

    architecture: ClassVar[str]  # GGUF's name for the family

    architectures: tuple[str, ...] = ()
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    bos_token_id: int | None = None
    eos_token_id: TokenIds = ()

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"rope_parameters": gather_rope(config)}

    def model_post_init(self, _: Any) -> None:
        if self.architectures and not any(name.endswith("ForCausalLM") for name in self.architectures):
            raise MoeboxError(
                f"config.json describes a {self.architectures[0]}, which does not generate text",
                "choose a causal language model",
            )
        if self.num_attention_heads % self.kv_heads or self.head_size % 2 or not self.head_size:
            raise MoeboxError(
                f"config.json has {self.num_attention_heads} query and {self.kv_heads} key heads of {self.head_size}",
                "correct it: the size must be even, and the key heads must divide the query heads",
            )

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def add_keys(self, header: GGUFWriter) -> None:
        header.add_vocab_size(self.vocab_size)
        header.add_context_length(self.max_position_embeddings)
        header.add_embedding_length(self.hidden_size)
        header.add_feed_forward_length(self.intermediate_size)
        header.add_block_count(self.num_hidden_layers)
        header.add_head_count(self.num_attention_heads)
        header.add_head_count_kv(self.kv_heads)
        header.add_key_length(self.head_size)
        header.add_value_length(self.head_size)
        header.add_layer_norm_rms_eps(self.rms_norm_eps)
        header.add_rope_dimension_count(self.head_size)
        self.rope_parameters.add_keys(header)

    def tensors(self, checkpoint: Checkpoint) -> Iterator[Tensor]:
        embedding = checkpoint.take("model.embed_tokens.weight", self.vocab_size, self.hidden_size)
        head = self._separate_head(checkpoint, embedding)
        yield Tensor("token_embd.weight", embedding.shape, embedding.chunks(), "matrix" if head else "head")
        for index in range(self.num_hidden_layers):
            layer = Layer(checkpoint, f"model.layers.{index}.", f"blk.{index}.")
            yield layer.exact("attn_norm.weight", "input_layernorm.weight", self.hidden_size)
            yield from self.attention(layer)
            yield layer.exact("ffn_norm.weight", "post_attention_layernorm.weight", self.hidden_size)
            yield from self.feed_forward(layer)
        yield Layer(checkpoint, "model.", "").exact("output_norm.weight", "norm.weight", self.hidden_size)
        if head:
            yield Tensor("output.weight", head.shape, head.chunks(), "head")
        yield from self.rope_parameters.tensors(self.head_size)

    def attention(self, layer: Layer) -> Iterator[Tensor]:
        size, width, bias = self.head_size, self.hidden_size, self.attention_bias
        queries, keys = self.num_attention_heads * size, self.kv_heads * size
        yield from layer.linear("attn_q", "self_attn.q_proj", queries, width, bias, rotary_head=size)
        yield from layer.linear("attn_k", "self_attn.k_proj", keys, width, bias, rotary_head=size)
        yield from layer.linear("attn_v", "self_attn.v_proj", keys, width, bias)
        yield from layer.linear("attn_output", "self_attn.o_proj", width, queries, bias)

    @abstractmethod
    def feed_forward(self, layer: Layer) -> Iterator[Tensor]: ...

    def _separate_head(self, checkpoint: Checkpoint, embedding: Weight) -> Weight | None:
        """A tied model may store its head all the same. transformers unties one that differs from the embedding."""
        if self.tie_word_embeddings and "lm_head.weight" not in checkpoint:
            return None
        head = checkpoint.take("lm_head.weight", *embedding.shape)
        return (
            None if self.tie_word_embeddings and all(map(np.array_equal, head.chunks(), embedding.chunks())) else head
        )
