"""DeepSeek V2, V3 and R1, and Kimi K2: latent attention, a few dense layers, then grouped experts with a shared one."""

from dataclasses import replace

from engine.families.blocks import output_head, read_window
from engine.families.feed_forward import Router, Scoring, experts, feed_forward, read_router
from engine.families.rope import Rotary, YarnVariant, rotary
from engine.families.unread_keys import unsupported
from engine.graph.builder import Builder
from engine.graph.ops import Buffer, LatentAttention
from engine.graph.weights import Weight

# Most published files lack the group keys. These models, told apart by their routers, are the ones that have groups.
PUBLISHED_GROUPS = {(256, 8, "sigmoid"): ("DeepSeek-V3 and R1", 8, 4), (160, 6, "softmax"): ("DeepSeek-V2", 8, 3)}
KIMI_K2 = (384, 50000.0)  # its experts, and its RoPE base


def forward(net: Builder) -> None:
    keys = net.keys.under("attention")
    # With the _mla keys, the plain ones describe the cache instead.
    suffix = "_mla" if "key_length_mla" in keys else ""
    key_size, value_size = (keys.integer(f"{name}_length{suffix}", least=1) for name in ("key", "value"))
    net.keys.integer("rope.dimension_count", most=key_size - 1)
    rope = rotary(net, key_size, interleaved=True, yarn=_yarn(net))
    dense_layers = net.keys.integer("leading_dense_block_count", 0)

    x = net.embed()
    for layer in net.layers():
        x = net.add(x, _attention(net, net.norm("attn_norm", x), rope, key_size, value_size))
        normed = net.norm("ffn_norm", x)
        x = net.add(x, feed_forward(net, normed) if layer < dense_layers else experts(net, normed, _router(net)))
    output_head(net, x)


def _attention(net: Builder, x: Buffer, rope: Rotary, key_size: int, value_size: int) -> Buffer:
    heads, rank = (net.keys.integer(f"attention.{name}", least=1) for name in ("head_count", "kv_lora_rank"))
    if read_window(net):
        raise unsupported(net.keys, "attention.sliding_window", "has a window in its latent attention")
    rotated = rope.angles.width
    plain = key_size - rotated

    both = net.linear("attn_kv_a_mqa", rank + rotated, net.hidden)
    latent, k = net.matmul(both.part(0, rank), x), net.matmul(both.part(rank, rank + rotated), x)
    if net.has("attn_q.weight"):
        q = net.project("attn_q", x, heads * key_size)
    else:
        q = net.project("attn_q_b", net.norm("attn_q_a_norm", net.project("attn_q_a", x, None)), heads * key_size)

    if key_absorbs := net.has("attn_k_b.weight"):
        key, value = _by_head(net, "attn_k_b", heads, rank, plain), _by_head(net, "attn_v_b", heads, value_size, rank)
        net.ignore("attn_kv_b.weight")  # ik_llama.cpp's files hold the same weights both ways
    else:
        fused = _by_head(net, "attn_kv_b", heads, plain + value_size, rank).tensor
        key, value = Weight(fused, range(plain)), Weight(fused, range(plain, plain + value_size))
    mixed = net.emit(
        LatentAttention,
        heads * value_size,
        q=rope.apply(net, q, key_size, plain),
        latent=net.norm("attn_kv_a_norm", latent),
        k_rotated=rope.apply(net, k, rotated),
        cache=net.cache(1, rank + rotated, 0),
        key=key,
        value=value,
        key_absorbs=key_absorbs,
        scale=net.keys.scale("attention.scale", key_size**-0.5) * rope.score_scale,
    )
    return net.project("attn_output", mixed, net.hidden)


def _by_head(net: Builder, name: str, heads: int, rows: int, columns: int) -> Weight:
    """A matrix for each head, which a file holds as a stack or as one tall matrix."""
    if net.rank(f"{name}.weight") == 2:
        return Weight(replace(net.weight(f"{name}.weight", heads * rows, columns).tensor, shape=(heads, rows, columns)))
    return net.weight(f"{name}.weight", heads, rows, columns)


def _yarn(net: Builder) -> YarnVariant:
    keys, multiplier = net.keys, "rope.scaling.yarn_log_multiplier"  # other architectures mean another thing by it
    ways = YarnVariant(score_growth=keys.scale(multiplier, 0.0))
    is_kimi = (keys.integer("expert_count", 0), keys.number("rope.freq_base", 0.0)) == KIMI_K2
    if not is_kimi or "rope.scaling.yarn_beta_fast" in keys:
        return ways
    net.notes.append("The file names no beta_fast for YaRN, so it is 1, as in Kimi K2.")
    return replace(ways, beta_fast=1.0)


def _router(net: Builder) -> Router:
    scoring: Scoring = "sigmoid" if net.has("exp_probs_b.bias") else "softmax"  # the bias came with V3
    router = read_router(net, scoring=scoring, normalise=False)
    known = PUBLISHED_GROUPS.get((router.count, router.active, router.scoring))
    if not known or "expert_group_count" in net.keys:
        return router
    models, count, kept = known
    net.notes.append(f"The file names no expert groups, so routing keeps the best {kept} of {count}, as in {models}.")
    return read_router(net, scoring=scoring, normalise=False, groups=(count, kept))
