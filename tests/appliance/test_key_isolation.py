"""Keys through a real daemon: each has its own cache, and none can starve another."""

import contextlib
import json
import socket

import pytest

from appliance.web.gateway import MAX_RELAYS
from benchmarks.crowd import post
from tests.support.daemon import children_of, running_daemon, wait_for
from tests.support.models import tiny_gguf

HEADER = "X-Moebox-Tenant"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


@contextlib.contextmanager
def key(http, name):
    secret = http.post("/api/v1/keys", json={"name": name}).json()["key"]
    try:
        yield {"Authorization": f"Bearer {secret}"}
    finally:
        http.delete(f"/api/v1/keys/{name}").raise_for_status()


@contextlib.contextmanager
def running(http, name, path):
    job = http.post("/api/v1/models", json={"source": str(path), "name": name}).json()
    wait_for(lambda: http.get(f"/api/v1/jobs/{job['id']}").json()["state"] == "done")
    try:
        http.put(f"/api/v1/models/{name}/settings", json={"threads": 1, "context": 256}).raise_for_status()
        http.post(f"/api/v1/models/{name}/start").raise_for_status()
        wait_for(lambda: http.get(f"/api/v1/models/{name}").json()["state"] == "ready")
        yield
    finally:
        http.delete(f"/api/v1/models/{name}")


@pytest.fixture(scope="module")
def fake(fake_daemon, gguf_file):
    with running(fake_daemon.http, "tenants", gguf_file):
        yield fake_daemon


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("keys")) as daemon, running(daemon.http, "tiny", tiny_gguf("llama")):
        yield daemon
        assert "Traceback" not in daemon.output() + daemon.http.get("/api/v1/logs/tiny").text


def test_the_daemon_alone_names_a_tenant_and_each_secret_is_another(fake):
    def tenant(headers):
        return http.post("/v1/completions", json={"model": "tenants"}, headers=headers).json()["headers"][HEADER]

    http = fake.http
    admins = tenant({})
    with key(http, "ann") as ann:
        anns = tenant(ann)
        assert anns == tenant(ann | {HEADER: admins}) != admins
        assert anns == tenant({"Authorization": "", "x-api-key": ann["Authorization"].split()[1]})
    with key(http, "ann") as another:
        assert tenant(another) not in (anns, admins)


@pytest.mark.slow
def test_a_key_that_holds_all_its_relays_leaves_some_for_another(fake):
    ask = {"model": "tenants", "stream": True, "then": "wait"}
    with key(fake.http, "bob") as bob, contextlib.ExitStack() as clients:
        for _ in range(MAX_RELAYS):
            assert clients.enter_context(post(fake.url, fake.key, ask)).recv(12) == b"HTTP/1.1 200"
        answers = [fake.http.post("/v1/completions", json={"model": "tenants"}, headers=each) for each in ({}, bob)]
        assert [each.status_code for each in answers] == [429, 200]
    wait_for(lambda: fake.http.get("/api/v1/logs/tenants").text.count("the client left") == MAX_RELAYS)


@pytest.mark.slow
def test_a_guess_at_another_keys_prompt_finds_nothing_cached(real):
    def cached(headers):
        ask = {"model": "tiny", "prompt": [7] * 70, "max_tokens": 1}
        usage = real.http.post("/v1/completions", json=ask, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with key(real.http, "a") as a, key(real.http, "b") as b:
        assert list(map(cached, (a, b, {}, a, b))) == [0, 0, 0, 64, 64]
    with key(real.http, "a") as remade:
        assert cached(remade) == 0


@pytest.mark.slow
def test_a_flood_of_slow_schemas_holds_up_no_other_key_and_is_dropped_when_it_hangs_up(real):
    def body(number):
        schema = {"patternProperties": {f"^a{n}x{number}.*$": {"type": "integer"} for n in range(1000)}}
        return CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}

    def is_answered(headers, ask):
        return real.http.post("/v1/chat/completions", json=ask, headers=headers, timeout=60).is_success

    (worker,) = children_of(real.process.pid)
    shaped = CHAT | {"response_format": {"type": "json_object"}}
    with key(real.http, "a") as a, key(real.http, "b") as b:
        with contextlib.ExitStack() as clients:
            for number in range(110):
                data = json.dumps(body(number)).encode()
                head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: {a['Authorization']}\r\nHost: localhost"
                client = clients.enter_context(socket.create_connection(("127.0.0.1", real.http.base_url.port)))
                client.sendall(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
            wait_for(lambda: not is_answered(a, CHAT))
            assert is_answered(b, CHAT) and is_answered(b, shaped)
        wait_for(lambda: is_answered(a, shaped))  # behind what is left of its own flood
    assert children_of(real.process.pid) == [worker]
