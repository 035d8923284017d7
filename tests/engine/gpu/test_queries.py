"""Attention on tensor cores takes queries of any size. These are the kernels that `make test` runs on the emulator."""

from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.gpu import trials
from tests.support.gpu.rig import TURING, Rig


@pytest.mark.parametrize("size", [1e7, 1e-9])
@pytest.mark.parametrize("latent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_queries_may_lie_outside_the_range_of_halves(latent, size):
    """The scores' scale makes up for their size. On this card a latent query comes a chunk at a time."""
    rig = Rig(TURING)
    made = trials.latent_attention(rig, Type.F32, absorbs=True) if latent else trials.grouped_attention(rig, 64)
    op = replace(made[0].ops[-1], scale=made[0].ops[-1].scale / size / 4)

    def resized(trial):
        rows = trial.shape.tokens
        queries = size * rig.random.standard_normal((rows, op.q.width)) * rig.random.uniform(0.1, 4, (rows, 1))
        return replace(trial, ops=[op], inputs={op.q: queries})

    rig.check(list(map(resized, made)))
