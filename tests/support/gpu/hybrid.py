"""Whole models on the cuda backend, with plans from the real planner."""

import contextlib
from dataclasses import replace

import numpy as np

from engine.backends.choice import load_backend
from engine.backends.reference.backend import ReferenceBackend
from engine.families import build_graph
from engine.graph.ops import Experts
from engine.layout.vram import expert_parts
from engine.modelfile.model import open_model
from engine.planner.machine import Gpu, GpuProfile
from engine.planner.plan import PURPOSES
from engine.planner.planner import plan_model
from engine.settings import Settings
from engine.units import MIB
from tests.support.engines import MACHINE, PROFILE, all_logits, random_tokens
from tests.support.gpu.cards import REAL, card, uuid_of
from tests.support.models import tiny_gguf

ALLOCATED = [purpose for purpose in PURPOSES if purpose != "runtime"]
SMALL = {"threads": 2, "context": 128, "chunk_size": 48, "max_batch": 3, "gpus": "all", "speculate": False}


def rules(*placed):
    """A rule file from pairs of a pattern and a device. What none matches goes to cuda:0."""
    entry = "- match: {{name: '{}'}}\n  replace: {{class: default, kwargs: {{generate_device: '{}'}}}}\n"
    return "".join(entry.format(*pair) for pair in placed)


EMBEDDING_ON_CPU, EXPERTS_ON_CPU = ("embed_tokens", "cpu"), (r"\.experts$", "cpu")
EQUAL = {"rtol": 0, "atol": 1e-4}
EXACT = {"cache_type": "f32"}  # with F32 weights too, no kernel rounds to halves
HYBRID = rules(EMBEDDING_ON_CPU, EXPERTS_ON_CPU)


def computer(*mebibytes):
    """Its cards have that much free, and are far faster than its CPU."""
    gpus = tuple(Gpu("Test GPU", uuid_of(index), "8.6", mib, mib, 5, 16) for index, mib in enumerate(mebibytes))
    cards = tuple(GpuProfile(gpu.uuid, 0, 1000, 100, 0.8, 0.5) for gpu in gpus)
    return replace(MACHINE, gpus=gpus), replace(PROFILE, gpus=cards, image="cuda13", core_int8_gops=1)


def planned(path, mebibytes=(1024,), outputs=48, **settings):
    machine, profile = computer(*mebibytes)
    model, chosen = open_model(path), Settings(**SMALL | settings)
    graph = build_graph(model)
    plan = plan_model(graph, machine, profile, chosen, outputs=outputs)
    plan.require_fit()
    return model, graph, plan, chosen


@contextlib.contextmanager
def loaded(model, graph, plan, settings, **emulated):
    """An emulated card has just the memory that the plan gives it."""
    capacities = {share.uuid: plan.allocated(share.device, *ALLOCATED) for share in plan.gpus}
    backend = load_backend(
        model, graph, plan, settings, open_card=lambda uuid: card(**{"memory": capacities[uuid]} | emulated)
    )
    with contextlib.closing(backend) if hasattr(backend, "close") else contextlib.nullcontext():
        yield backend


def assert_equal(backend, model, graph, plan, prompt=37, decoded=3):
    tokens = random_tokens(prompt + decoded)
    expected = all_logits(ReferenceBackend(model, graph, plan), plan, tokens)
    np.testing.assert_allclose(all_logits(backend, plan, tokens, decoded), expected, **EQUAL)


def assert_allocation_is_the_plan(backend, graph):
    """What an expert cache leaves over is less than one expert."""
    if not REAL:
        slot = max((sum(expert_parts(op)) for op in graph.ops if isinstance(op, Experts)), default=0)
        for name, each in backend.cards.items():
            assert each.device.reserved == backend.plan.allocated(name, *ALLOCATED)
            assert each.device.arenas[0].left < (slot if backend.plan.allocated(name, "expert_cache") else 1)


def with_cache(family, experts, **settings):
    """A plan with room for about that many experts on its card."""
    settings = EXACT | {"rules": HYBRID} | settings
    _, graph, bare, _ = planned(tiny_gguf(family), **settings)
    slot = max(sum(expert_parts(op)) for op in graph.ops if isinstance(op, Experts))
    room = (bare.allocated("cuda:0", *ALLOCATED) + experts * slot) // MIB + 1
    return planned(tiny_gguf(family), (room,), expert_cache=True, **settings)
