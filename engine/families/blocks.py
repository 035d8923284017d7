"""The blocks that families share."""

from dataclasses import dataclass

from engine.families.rope import Rotary
from engine.graph.builder import Builder
from engine.graph.ops import Attention, Buffer, Experts, FeedForward, Matmul, Route, Weight


@dataclass(frozen=True)
class Heads:
    queries: int
    cached: int
    key_size: int
    value_size: int


def read_heads(net: Builder) -> Heads:
    keys = net.keys.under("attention")
    queries = keys.integer("head_count", least=1)
    cached = keys.integer("head_count_kv", queries, least=1)
    if queries % cached:
        raise keys.invalid("head_count_kv", f"is {cached}, which does not divide the {queries} query heads")
    size = net.hidden // queries
    return Heads(
        queries, cached, keys.integer("key_length", size, least=1), keys.integer("value_length", size, least=1)
    )


def attention(net: Builder, x: Buffer, heads: Heads, rotary: Rotary, *, scale: float | None = None) -> Buffer:
    q = net.linear("attn_q", x, heads.queries * heads.key_size)
    k = net.linear("attn_k", x, heads.cached * heads.key_size)
    v = net.linear("attn_v", x, heads.cached * heads.value_size)
    mixed = net.emit(
        Attention,
        heads.queries * heads.value_size,
        q=rotary.apply(net, q, heads.key_size),
        k=rotary.apply(net, k, heads.key_size),
        v=v,
        cache=net.cache(heads.cached, heads.key_size, heads.value_size),
        scale=scale or heads.key_size**-0.5,
    )
    return net.linear("attn_output", mixed, net.hidden)


def feed_forward(net: Builder, x: Buffer, suffix: str = "") -> Buffer:
    return net.emit(FeedForward, net.hidden, x=x, **_projections(net, suffix))


def experts(net: Builder, x: Buffer) -> Buffer:
    count = net.keys.integer("expert_count", least=1, most=1 << 16)
    active = net.keys.integer("expert_used_count", least=1, most=count)
    routing = net.emit(Route, 2 * active, logits=net.linear("ffn_gate_inp", x, count))
    return net.emit(Experts, net.hidden, x=x, routing=routing, **_projections(net, "_exps", count))


def output_head(net: Builder, x: Buffer, scale: float = 1.0) -> None:
    """Where the file has no output matrix, it is the embedding table."""
    table = net.weight("token_embd.weight", None, net.hidden)
    weight = net.optional("output.weight", *table.shape) or table
    net.emit(Matmul, table.shape[0], x=net.norm("output_norm", x), weight=weight, bias=None, scale=scale)


def _projections(net: Builder, suffix: str, *stack: int) -> dict[str, Weight | None]:
    # The width comes from the shape, since the header's key is wrong in some published files.
    width = net.weight(f"ffn_gate{suffix}.weight", *stack, None, net.hidden).shape[-2]
    shapes = {"gate": (width, net.hidden), "up": (width, net.hidden), "down": (net.hidden, width)}
    fields: dict[str, Weight | None] = {}
    for role, (rows, columns) in shapes.items():
        fields[role] = net.weight(f"ffn_{role}{suffix}.weight", *stack, rows, columns)
        fields[f"{role}_bias"] = net.optional(f"ffn_{role}{suffix}.bias", *stack, rows)
    return fields
