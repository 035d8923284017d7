"""What each op computes."""

from functools import singledispatch

import torch
from torch import Tensor

from engine.backends.reference.state import State
from engine.graph import ops


@singledispatch
def compute(op: ops.Op, state: State) -> Tensor:
    raise TypeError(f"{type(op).__name__} has no reference definition")


@compute.register
def embed(op: ops.Embed, state: State) -> Tensor:
    return state.weight(op.table, [token for segment in state.segments for token in segment.tokens]) * op.scale


@compute.register
def select(op: ops.Select, state: State) -> Tensor:
    return torch.cat([state[op.x][rows.stop - segment.outputs : rows.stop] for segment, rows in state.spans()])


@compute.register
def norm(op: ops.Norm, state: State) -> Tensor:
    x = state[op.x].unflatten(1, (-1, op.weight.shape[0]))
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.epsilon) * state.weight(op.weight)).flatten(1)


@compute.register
def matmul(op: ops.Matmul, state: State) -> Tensor:
    return _linear(state, state[op.x], op.weight, op.bias) * op.scale


@compute.register
def add(op: ops.Add, state: State) -> Tensor:
    return state[op.x] + op.scale * state[op.y]


@compute.register
def angles(op: ops.Angles, state: State) -> Tensor:
    positions = torch.cat([segment.start + torch.arange(len(segment.tokens)) for segment in state.segments])
    frequencies = torch.tensor(op.frequencies) / (state.weight(op.divisors) if op.divisors else 1.0)
    radians = positions[:, None] * frequencies
    return torch.cat([radians.cos(), radians.sin()], 1) * op.magnitude


@compute.register
def rope(op: ops.Rope, state: State) -> Tensor:
    cos, sin = state[op.angles][:, None].chunk(2, -1)
    pairs = torch.arange(op.angles.width // 2)
    first = op.offset + (2 * pairs if op.interleaved else pairs)
    second = first + (1 if op.interleaved else len(pairs))
    x = state[op.x].unflatten(1, (-1, op.head_size))
    out: Tensor = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out.flatten(1)


@compute.register
def attention(op: ops.Attention, state: State) -> Tensor:
    cache, results = op.cache, []
    for segment, rows in state.spans():
        history = state.remember(cache, segment, torch.cat([state[op.k][rows], state[op.v][rows]], 1))
        q = state[op.q][rows].unflatten(1, (cache.heads, -1, cache.key_size))
        k = history[:, : op.k.width].unflatten(1, (cache.heads, -1))
        v = history[:, op.k.width :].unflatten(1, (cache.heads, -1))
        age = segment.start + torch.arange(len(q))[:, None] - torch.arange(len(k))
        scores = (torch.einsum("qhgd,khd->hgqk", q, k) * op.scale).masked_fill(age < 0, -torch.inf)
        results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1))
    return torch.cat(results)


@compute.register
def route(op: ops.Route, state: State) -> Tensor:
    weights, chosen = state[op.logits].softmax(-1).topk(op.out.width // 2)
    return torch.cat([chosen.float(), weights / weights.sum(-1, keepdim=True)], 1)


@compute.register
def feed_forward(op: ops.FeedForward, state: State) -> Tensor:
    return _gated(op, state, state[op.x], slice(None))


@compute.register
def experts(op: ops.Experts, state: State) -> Tensor:
    x = state[op.x]
    chosen, weights = state[op.routing].chunk(2, 1)
    out = torch.zeros_like(x)
    for expert in chosen.unique().int().tolist():
        rows, slots = torch.where(chosen == expert)
        out[rows] += weights[rows, slots, None] * _gated(op, state, x[rows], expert)
    return out


def _gated(op: ops.FeedForward, state: State, x: Tensor, index: int | slice) -> Tensor:
    gate = _linear(state, x, op.gate, op.gate_bias, index)
    up = _linear(state, x, op.up, op.up_bias, index)
    return _linear(state, gate * gate.sigmoid() * up, op.down, op.down_bias, index)


def _linear(
    state: State, x: Tensor, weight: ops.Weight, bias: ops.Weight | None, index: int | slice = slice(None)
) -> Tensor:
    return x @ state.weight(weight, index).T + (state.weight(bias, index) if bias else 0.0)
