"""`moebox serve` has no supervisor, and watches itself."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

from appliance.cli.lone_server import wait_for_stall
from appliance.workers.timeouts import Timeouts
from engine.server.http.app import create_app
from engine.server.loading import load_model
from engine.server.service import Service
from engine.settings import Settings
from tests.support.serving import planned

BRISK = Timeouts(report=0.01, stall=0.05, step=0.05)


def test_a_load_that_stands_still_is_found(gguf_file):
    plan, freed = planned(gguf_file)[2], threading.Event()
    with Service(
        "m", plan, lambda progress: freed.wait() and load_model(gguf_file, plan, Settings(), progress)
    ) as held:
        try:
            assert "loading stood still" in wait_for_stall(held, BRISK).cause
        finally:
            freed.set()


def test_a_step_that_never_ends_is_found_and_an_idle_model_is_not(gguf_file, monkeypatch):
    plan, freed = planned(gguf_file)[2].model_copy(update={"prefill_tps": 1e9}), threading.Event()
    loaded = load_model(gguf_file, plan, Settings(), lambda *_: None)
    run = loaded.backend.run
    monkeypatch.setattr(loaded.backend, "run", lambda segments: freed.wait() and run(segments))
    with Service("m", plan, lambda _: loaded) as service, ThreadPoolExecutor() as threads:
        service.wait_until_ready()
        stall = threads.submit(wait_for_stall, service, BRISK)
        was_found_idle = wait([stall], 4 * BRISK.step).done
        threads.submit(create_app(service).test_client().post, "/v1/completions", json={"prompt": "a", "max_tokens": 1})
        try:
            assert "a step of the model did not end" in stall.result(60).cause and not was_found_idle
        finally:
            freed.set()
