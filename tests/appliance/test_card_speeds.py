"""A plan calls its GPU figures estimates until a benchmark has measured the card."""

from types import SimpleNamespace

import pytest

from appliance.cli import measure
from appliance.cli.plan_report import report
from appliance.planning import snapshot
from appliance.services.benchmarks import BenchmarkService
from engine.measure import speed
from engine.modelfile.model import open_model
from engine.settings import Settings
from tests.support.daemon import wait_for
from tests.support.shapes import QWEN3, described, shape_file


@pytest.fixture
def planned(home, monkeypatch):
    monkeypatch.setenv("MOEBOX_HOME", str(home.path))
    monkeypatch.setattr(snapshot, "detect_machine", lambda: described("xeon6430-4090d"))
    monkeypatch.setattr(snapshot, "measured", lambda machine, _: machine)
    return lambda **settings: snapshot.preview(home, open_model(shape_file(QWEN3)), Settings(**settings), None)


def bench(monkeypatch, depth=0, degraded=()):
    """On a card that turns out half as fast as predicted."""

    def measure_speed(model, graph, plan, settings, work):
        return speed.Speed(None, plan.decode_tps / 2, 1, 0, 1, 1, plan.isa, 1, (), None, degraded)

    monkeypatch.setattr(speed, "measure_speed", measure_speed)
    measure.bench.__wrapped__(str(shape_file(QWEN3)), Settings(), depth=depth)


def test_a_bench_ends_the_estimates_if_it_measured_what_the_plan_predicts(planned, monkeypatch):
    assert "estimates" not in " ".join(report(planned(gpus="none")))
    bench(monkeypatch, depth=4096)
    bench(monkeypatch, degraded=("A kernel runs on the CPU.",))
    assert planned().gpu_estimated and "GPU figures are estimates" in list(report(planned()))[1]
    bench(monkeypatch)
    assert not planned().gpu_estimated and "estimates" not in " ".join(report(planned()))
    assert "The last benchmark with GPU 0 on this machine decoded at 50% of its predicted speed." in planned().reasons


def test_the_consoles_benchmark_ends_them_too(planned, home):
    plan = planned()
    result = SimpleNamespace(prefill_tps=1, decode_tps=2 * plan.decode_tps, disturbed=False)
    status = SimpleNamespace(state="ready", plan=plan, degraded=())
    supervisor = SimpleNamespace(status=lambda _: status, report=lambda _: None, benchmark=lambda _: result)
    model = SimpleNamespace(name="m", source="m")
    store = SimpleNamespace(run=lambda *_: [], model=lambda _: model)
    benchmarks = BenchmarkService(home, store, supervisor)
    benchmarks.start("m")
    wait_for(lambda: benchmarks.latest("m").state == "done")
    assert any("decoded at 200% of" in reason for reason in planned().reasons)
