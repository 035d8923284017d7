"""Granite MoE: Mixtral's layers with four multipliers, and a shared expert in some models."""

from engine.families.blocks import attention, output_head, read_heads
from engine.families.feed_forward import experts, read_router
from engine.families.rope import rotary
from engine.graph.builder import Builder


def forward(net: Builder) -> None:
    heads = read_heads(net)
    rope = rotary(net, heads.key_size, interleaved=True)
    router = read_router(net)
    attention_scale = net.keys.number("attention.scale", 0.0)
    residual_scale = net.keys.positive("residual_scale", 1.0)

    x = net.embed(net.keys.positive("embedding_scale", 1.0))
    for _ in net.layers():
        x = net.add(x, attention(net, net.norm("attn_norm", x), heads, rope, scale=attention_scale), residual_scale)
        x = net.add(x, experts(net, net.norm("ffn_norm", x), router), residual_scale)
    output_head(net, x, 1 / net.keys.positive("logit_scale"))
