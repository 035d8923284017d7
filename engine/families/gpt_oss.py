"""gpt-oss: attention with sinks, through a window in every other layer, and experts with biases and a capped gate."""

from engine.families.blocks import attention, output_head, read_heads
from engine.families.feed_forward import experts, read_router
from engine.families.rope import YarnVariant, rotary
from engine.graph.builder import Builder
from engine.graph.ops import Gating

GATING = Gating(slope=1.702, limit=7.0, shift=1.0)


def forward(net: Builder) -> None:
    heads = read_heads(net)
    rope = rotary(net, heads.key_size, interleaved=False, yarn=YarnVariant(whole_bounds=False))
    router = read_router(net)
    net.keys.integer("attention.sliding_window", least=1)  # it has one

    x = net.embed()
    for _ in net.layers():
        net.require("attn_sinks.weight", "attn_output.bias", "ffn_gate_inp.bias", "ffn_down_exps.bias")
        normed = net.norm("attn_norm", x)
        x = net.add(x, attention(net, normed, heads, rope, window_period=2))
        x = net.add(x, experts(net, net.norm("post_attention_norm", x), router, GATING))
    output_head(net, x)
