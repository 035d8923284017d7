"""Llama and its kin (Mistral, SmolLM), dense or with Mixtral's experts."""

from engine.families.blocks import attention, experts, feed_forward, output_head, read_heads
from engine.families.rope import rotary
from engine.graph.builder import Builder


def forward(net: Builder) -> None:
    heads = read_heads(net)
    rope = rotary(net, heads.key_size, interleaved=True)
    mix = experts if net.keys.integer("expert_count", 0) else feed_forward

    x = net.embed()
    for _ in net.layers():
        x = net.add(x, attention(net, net.norm("attn_norm", x), heads, rope))
        x = net.add(x, mix(net, net.norm("ffn_norm", x)))
    output_head(net, x)
