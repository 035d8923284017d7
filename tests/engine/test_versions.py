"""A daemon and a worker of different versions. The fixtures are what each release wrote, and are never edited."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from engine.backends.choice import load_backend
from engine.errors import MoeboxError
from engine.server.spec import Benchmark, PlanSummary, WorkerSpec, WorkerStatus
from engine.settings import Settings
from tests.support.engines import planned
from tests.support.models import tiny_gguf

KINDS = {"status": WorkerStatus, "benchmark": Benchmark}
WRITTEN = sorted((Path(__file__).parents[1] / "fixtures/workers").glob("*/*.json"))
SPECS, REPORTS = [path for path in WRITTEN if path.stem == "spec"], [path for path in WRITTEN if path.stem in KINDS]

each_file = pytest.mark.parametrize("path", REPORTS, ids=lambda path: f"{path.parent.name}-{path.stem}")


def leaves(value, place=()):
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, each in parts for leaf in leaves(each, (*place, key))}
    return {(place, value)}


def with_a_new_field(value):
    if isinstance(value, dict):
        return {key: with_a_new_field(each) for key, each in value.items()} | {"new": 1}
    return list(map(with_a_new_field, value)) if isinstance(value, list) else value


@each_file
def test_what_a_release_wrote_is_read_and_written_back_whole(path):
    read = KINDS[path.stem].model_validate_json(path.read_bytes())
    assert leaves(json.loads(path.read_bytes())) <= leaves(read.model_dump(mode="json"))


@each_file
def test_a_later_versions_fields_are_ignored(path):
    kind, later = KINDS[path.stem], json.dumps(with_a_new_field(json.loads(path.read_bytes())))
    assert kind.model_validate_json(later) == kind.model_validate_json(path.read_bytes())


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.parent.name)
def test_each_releases_plan_and_todays_have_a_summary(path):
    for plan in (json.loads(path.read_bytes())["plan"], planned(tiny_gguf("granitemoe"))[2].model_dump(mode="json")):
        assert leaves(PlanSummary.model_validate(plan).model_dump(mode="json")) <= leaves(plan)


def test_a_later_versions_setting_is_refused_and_not_dropped():
    spec = json.loads(SPECS[0].read_bytes())
    with pytest.raises(ValidationError, match=r"settings\.new"):
        WorkerSpec.model_validate_json(json.dumps(spec | {"settings": {"new": 1}}))


def test_a_plan_for_another_graph_is_refused():
    model, graph, plan = planned(tiny_gguf("granitemoe"))
    with pytest.raises(MoeboxError, match="another version of Moebox"):
        load_backend(model, graph, plan.model_copy(update={"op_devices": plan.op_devices[1:]}), Settings())
