"""Llama and its kin (Mistral, SmolLM, TeleChat), dense or with Mixtral's experts."""

from engine.families.blocks import attention, output_head, read_heads
from engine.families.feed_forward import experts, feed_forward, read_router
from engine.families.rope import rotary
from engine.graph.builder import Builder


def forward(net: Builder) -> None:
    heads = read_heads(net)
    rope = rotary(net, heads.key_size, interleaved=True)
    router = read_router(net) if net.keys.integer("expert_count", 0) else None

    x = net.embed()
    for _ in net.layers():
        x = net.add(x, attention(net, net.norm("attn_norm", x), heads, rope))
        normed = net.norm("ffn_norm", x)
        x = net.add(x, experts(net, normed, router) if router else feed_forward(net, normed))
    output_head(net, x)
