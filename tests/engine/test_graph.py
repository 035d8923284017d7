"""What a header must hold to become a Graph."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from engine.errors import MoeboxError
from engine.families import build_graph
from engine.graph import ops
from engine.modelfile.model import open_model
from tests.support import ggufs
from tests.support.models import tiny_gguf


def test_a_graph_describes_its_model_and_uses_every_tensor():
    model = open_model(tiny_gguf("granitemoe"))
    graph = build_graph(model)
    assert (graph.architecture, graph.layers, graph.vocab_size, graph.context_length) == ("granitemoe", 2, 512, 2048)
    assert (graph.experts, len(graph.caches)) == (8, 2)
    assert {tensor.name for tensor in graph.tensors} == set(model.tensors)


def test_the_last_layers_experts_run_only_for_wanted_logits():
    graph = build_graph(open_model(tiny_gguf("granitemoe")))
    assert [op.out.per_output for op in graph.ops if isinstance(op, ops.Experts)] == [False, True]
    assert graph.logits.per_output


def test_layers_that_share_an_earlier_ones_cache_run_only_for_wanted_logits():
    graph = build_graph(open_model(tiny_gguf("gemma4_text+small")))
    attending, filled = [op for op in graph.ops if isinstance(op, ops.Attention)], len(graph.caches)
    assert [op.out.per_output for op in attending] == [False] * filled + [True] * (len(attending) - filled)
    assert len(attending) > filled
    assert not any(op.k.per_output or op.v.per_output for op in attending)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba', which is not supported.*granitemoe"),
        ({}, {"blk.1.attn_v.weight": None}, "lacks the tensor blk.1.attn_v.weight"),
        ({}, {"blk.0.extra.weight": np.ones(4, np.float32)}, "does not use .blk.0.extra.weight"),
        ({}, {"blk.0.attn_norm.weight": np.ones(8, np.float32)}, r"attn_norm.weight has the shape \[8\], not \[256\]"),
        ({}, {"output_norm.weight": np.ones((2, 256), np.float32)}, r"has the shape \[2, 256\], not \[256\]"),
        ({}, {"output_norm.weight": (np.ones(256, np.int32), Type.I32)}, "output_norm.weight has the type I32"),
        ({"granitemoe.block_count": 1}, {}, "does not use .blk.1"),
        ({"granitemoe.block_count": 4_000_000}, {}, "block_count is 4000000"),
        ({"granitemoe.block_count": 256}, {}, "lacks the tensor blk.2"),
        ({"granitemoe.block_count": 257}, {}, "block_count is 257, outside 1 to 256"),
        ({"granitemoe.expert_count": 16_384}, {}, r"has the shape \[.*\], not \[.*16384"),
        ({"granitemoe.expert_count": 16_385}, {}, "expert_count is 16385, outside 1 to 16384"),
        ({"granitemoe.block_count": "two"}, {}, "block_count should be a whole number"),
        ({"granitemoe.embedding_length": None}, {}, "embedding_length is missing"),
        ({"granitemoe.attention.head_count": 0}, {}, "head_count is 0"),
        ({"granitemoe.attention.head_count_kv": 3}, {}, "does not divide the 4 query heads"),
        ({"granitemoe.expert_used_count": 9}, {}, "expert_used_count is 9"),
        ({"granitemoe.logit_scale": 0.0}, {}, "logit_scale is 0.0"),
        ({"granitemoe.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"granitemoe.rope.dimension_count": 66}, {}, "dimension_count is 66"),
        ({"granitemoe.rope.scaling.type": "longrope"}, {}, "RoPE scaling 'longrope'"),
        ({"granitemoe.attention.causal": False}, {}, "attends in both directions"),
        ({"granitemoe.attention.temperature_scale": 0.1}, {}, "scales attention by position"),
        ({}, {"blk.0.ffn_down.0.weight": np.ones(4, np.float32)}, "a tensor for each expert.*use a newer GGUF"),
        ({"tokenizer.ggml.tokens": ["a", "b"]}, {}, "does not list the 512 tokens"),
    ],
)
def test_what_cannot_run_is_named_from_the_header(tmp_path, keys, tensors, message):
    path = ggufs.edited(tiny_gguf("granitemoe"), tmp_path / "model.gguf", keys, tensors)
    with pytest.raises(MoeboxError, match=message):
        build_graph(open_model(path))
