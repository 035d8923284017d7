"""Names a Graph's ops as Hugging Face's models name their modules, which is how rule files speak of them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from engine.graph.graph import Graph
from engine.graph.ops import Embed, Experts, FeedForward, Matmul, Op

# "router" is the module of its own that some families route with, where others use a plain linear one.
Kind = Literal["linear", "norm", "embedding", "router", "rotary", "attention", "mlp", "moe", "experts", "frame"]


@dataclass(frozen=True)
class Module:
    path: str
    kind: Kind
    ops: tuple[int, ...]  # those that use its own weights


@dataclass(frozen=True)
class Naming:
    block: str = "mlp"
    router: str = "gate"
    router_kind: Kind = "linear"
    shared: str = "shared_expert"


# Where a family differs from Qwen. The names are those of transformers 4, which KTransformers' models follow.
NAMINGS = {
    "deepseek2": Naming(router_kind="router", shared="shared_experts"),
    "glm4moe": Naming(router_kind="router", shared="shared_experts"),
    "gpt-oss": Naming(router="router", router_kind="router"),
    "granitemoe": Naming("block_sparse_moe", "router", "router"),
    "llama": Naming("block_sparse_moe"),
}

# By the name of a layer's tensor.
IN_LAYER: dict[str, tuple[str, Kind]] = {
    "attn_norm": ("input_layernorm", "norm"),
    "ffn_norm": ("post_attention_layernorm", "norm"),
    "post_attention_norm": ("post_attention_layernorm", "norm"),
    "attn_q": ("self_attn.q_proj", "linear"),
    "attn_k": ("self_attn.k_proj", "linear"),
    "attn_v": ("self_attn.v_proj", "linear"),
    "attn_output": ("self_attn.o_proj", "linear"),
    "attn_q_norm": ("self_attn.q_norm", "norm"),
    "attn_k_norm": ("self_attn.k_norm", "norm"),
    "attn_sinks": ("self_attn", "attention"),
    "attn_q_a": ("self_attn.q_a_proj", "linear"),
    "attn_q_a_norm": ("self_attn.q_a_layernorm", "norm"),
    "attn_q_b": ("self_attn.q_b_proj", "linear"),
    "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa", "linear"),
    "attn_kv_a_norm": ("self_attn.kv_a_layernorm", "norm"),
    "attn_kv_b": ("self_attn.kv_b_proj", "linear"),
    "attn_k_b": ("self_attn.kv_b_proj", "linear"),
}


def modules_of(graph: Graph) -> tuple[Module, ...]:
    """Every module, each after its parent. A layer's routed experts are one module."""
    naming = NAMINGS.get(graph.architecture, Naming())
    kinds: dict[str, Kind] = {"": "frame", "model": "frame", "model.rotary_emb": "rotary", "model.layers": "frame"}
    ops: dict[str, list[int]] = {}
    moe_layers = {layer for op, layer in zip(graph.ops, graph.op_layers, strict=True) if isinstance(op, Experts)}
    for layer in range(graph.layers):
        prefix = f"model.layers.{layer}"
        kinds |= {prefix: "frame", f"{prefix}.self_attn": "attention", f"{prefix}.self_attn.rotary_emb": "rotary"}
        kinds |= {f"{prefix}.{naming.block}": "moe"} if layer in moe_layers else {f"{prefix}.mlp": "mlp"}
    fused: Counter[str] = Counter()
    for index, op in enumerate(graph.ops):
        for path, kind in _owners(op, naming, fused) if op.weights else ():
            kinds.setdefault(path.rpartition(".")[0], "mlp")  # the shared expert
            kinds[path] = kind
            ops.setdefault(path, []).append(index)
    return tuple(Module(path, kind, tuple(ops.get(path, ()))) for path, kind in kinds.items())


def _owners(op: Op, naming: Naming, fused: Counter[str]) -> Iterator[tuple[str, Kind]]:
    name = op.weights[0].tensor.name
    if not (found := re.match(r"blk\.(\d+)\.(\w+)", name)):
        if isinstance(op, Embed):
            yield "model.embed_tokens", "embedding"
        elif isinstance(op, Matmul):
            yield "lm_head", "linear"
        else:
            yield ("model.norm", "norm") if name.startswith("output_norm") else ("model.rotary_emb", "rotary")
        return
    layer, role = f"model.layers.{found[1]}", found[2]
    block = f"{layer}.{naming.block}"
    if role == "attn_qkv":
        role = f"attn_{'qkv'[fused[name]]}"
        fused[name] += 1
    if isinstance(op, Experts):
        yield f"{block}.experts", "experts"
    elif isinstance(op, FeedForward):
        parent = f"{block}.{naming.shared}" if role.endswith("_shexp") else f"{layer}.mlp"
        yield from ((f"{parent}.{part}_proj", "linear") for part in ("gate", "up", "down"))
    elif role in ("ffn_gate_inp", "exp_probs_b"):
        yield f"{block}.{naming.router}", naming.router_kind
    elif role == "ffn_gate_inp_shexp":
        yield f"{block}.shared_expert_gate", "linear"
    else:
        path, kind = IN_LAYER[role]
        yield f"{layer}.{path}", kind
