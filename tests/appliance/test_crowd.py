"""A real daemon and a real worker under more clients than there are places."""

import contextlib

import httpx
import pytest

from benchmarks.crowd import crowd, post
from engine.scheduler.generator import MAX_WAITING
from tests.support.daemon import running_daemon, wait_for
from tests.support.serving import parrot_gguf

ASK = {"model": "parrot", "prompt": "x" * 70, "temperature": 0}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowd")
    with running_daemon(folder / "home") as daemon:
        http, path = daemon.http, parrot_gguf(folder / "parrot.gguf", "abc", for_ever=True)
        job = http.post("/api/v1/models", json={"source": str(path), "name": "parrot"}).json()
        wait_for(lambda: http.get(f"/api/v1/jobs/{job['id']}").json()["state"] == "done")
        settings = {"threads": 1, "max_batch": 4, "context": 1 << 17}
        http.put("/api/v1/models/parrot/settings", json=settings).raise_for_status()
        http.post("/api/v1/models/parrot/start")
        wait_for(lambda: http.get("/api/v1/models/parrot").json()["state"] in ("ready", "failed"))
        yield daemon
        assert "Traceback" not in daemon.output() + http.get("/api/v1/logs/parrot").text


def look_around(daemon):
    """On new connections, which need the thread that accepts them."""
    for path in ("/health", "/"):
        response = httpx.get(daemon.url + path, headers=daemon.http.headers, trust_env=False, verify=False, timeout=120)
        assert response.status_code == 200


def test_each_of_64_clients_gets_a_reply_though_some_never_read_and_some_vanish(daemon):
    endings = crowd(daemon.url, daemon.key, [ASK | {"max_tokens": 8}] * 64, lambda: look_around(daemon))
    assert endings == {"reply": 48, "vanished": 16}


def test_a_full_queue_answers_429_until_its_clients_leave(daemon):
    with contextlib.ExitStack() as clients:
        for _ in range(4 + MAX_WAITING):
            assert clients.enter_context(post(daemon.url, daemon.key, ASK | {"stream": True})).recv(12)[-3:] == b"200"
        endings = crowd(daemon.url, daemon.key, [ASK] * 5, lambda: look_around(daemon))
        assert endings == {"429": 5}
    wait_for(lambda: daemon.http.post("/v1/completions", json=ASK | {"max_tokens": 1}).is_success)
