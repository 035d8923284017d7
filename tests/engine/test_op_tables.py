"""Every op has an entry in every layer, so a layer that forgets one fails here under the op's name."""

import functools

import pytest

from engine.backends.cpu import _native
from engine.backends.cpu import lowering as cpu
from engine.backends.cpu.operands import Operands
from engine.backends.cpu.weights import HostWeights
from engine.backends.cuda.lowering import lower as cuda
from engine.backends.reference import ops as reference
from engine.graph import ops
from engine.layout import cpu_scratch, cuda_scratch
from tests.support.models import tiny_gguf
from tests.support.serving import planned

OPS = [each for each in vars(ops).values() if isinstance(each, type) and issubclass(each, ops.Op)]
KINDS = [each for each in OPS if each not in (ops.Op, ops.PagedAttention)]
TABLES = {
    "cpu_scratch": cpu_scratch.SCRATCH,
    "cuda_scratch": cuda_scratch.PIECES,
    "reference": reference.DEFINITIONS,
    "cpu": cpu.LOWERINGS,
    "cuda": cuda.LOWERINGS,
}
FAMILIES = ["deepseek_v3", "qwen3_5_moe_text", "gemma4_text"]  # between them, they use every op

every_op = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@every_op
@pytest.mark.parametrize("table", TABLES)
def test_an_op_is_in_every_table(table, kind):
    assert kind in TABLES[table], f"{kind.__name__} has no entry in the {table} table"


@functools.cache
def loaded(family):
    model, graph, plan = planned(tiny_gguf(family))
    return graph, Operands(HostWeights(model, graph, plan), graph, plan)


@every_op
def test_the_native_module_takes_an_op_with_the_fields_that_it_is_given(kind):
    uses = ((op, operands) for graph, operands in map(loaded, FAMILIES) for op in graph.ops if type(op) is kind)
    op, operands = next(uses, (None, None))
    assert op, f"no model of FAMILIES uses {kind.__name__}"
    assert isinstance(cpu.lower([op], operands), _native.Op)
