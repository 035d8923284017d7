"""Tenants at a worker's HTTP server: before their requests reach the scheduler, and in which cache they end up."""

import contextlib
import json
import os
import socket
import threading

import httpx
import pytest

from engine.scheduler.generator import MAX_WAITING
from engine.server import service as service_module
from engine.server.http.listen import bind_port
from engine.server.http.server import http_server
from engine.server.loading import load_model
from engine.server.service import Service
from engine.server.sharing import tenants
from engine.settings import Settings
from engine.text import grammar, template
from engine.units import MIB
from engine.worker import worker_app
from tests.support.daemon import children_of, wait_for
from tests.support.models import tiny_gguf
from tests.support.scripted import CHAT, COMPLETIONS, HELLO, started
from tests.support.serving import planned

PROMPT = {"prompt": [5] * 70, "max_tokens": 1}
SHORT = {"messages": HELLO, "max_tokens": 1}
ENDLESS = {"patternProperties": {f"^a{n}x.*$": {"type": "integer"} for n in range(1000)}}


def held_to(schema):
    return SHORT | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


class Worker:
    def __init__(self, http, clients):
        self.http, self.clients = http, clients

    def ask(self, tenant, body, path=CHAT):
        return self.http.post(path, json=body, headers={tenants.HEADER: tenant})

    def cached(self, tenant, **fields):
        return cached(self.ask(tenant, PROMPT | fields, COMPLETIONS))

    def send(self, tenant, body, path=CHAT):
        """Reads nothing, and hangs up with `clients`."""
        data = json.dumps(body).encode()
        client = self.clients.enter_context(socket.create_connection(("127.0.0.1", self.http.base_url.port)))
        head = f"POST {path} HTTP/1.1\r\n{tenants.HEADER}: {tenant}\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall(head.encode() + data)
        return client


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def working(**settings):
    path, settings = tiny_gguf("llama"), {"context": 256, "max_batch": 1} | settings
    *_, plan = planned(path, **settings)
    service = Service("tiny", plan, lambda progress: load_model(path, plan, Settings(**settings), progress))
    listener = bind_port("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with (
        http_server(worker_app(service), listener),
        service,
        httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http,
        contextlib.ExitStack() as clients,
    ):
        service.wait_until_ready()
        yield Worker(http, clients)


@pytest.mark.parametrize(("share_cache", "others"), [(None, 0), (True, 64)])
def test_each_tenant_has_its_own_cache_unless_the_owner_shares_it(share_cache, others):
    with working(share_cache=share_cache) as worker:
        assert [worker.cached(tenant) for tenant in "aba"] == [0, others, 64]


def test_a_requests_own_salt_divides_its_tenants_cache_and_reaches_no_other():
    with working(context=512) as worker:
        asked = [("a", "b"), ("a", "c"), ("ab", ""), ("b", "b"), ("a", "b")]
        assert [worker.cached(tenant, cache_salt=salt) for tenant, salt in asked] == [0, 0, 0, 0, 64]


def test_counting_tokens_tells_what_was_left_out():
    with working() as worker:
        body = {"model": "tiny", "messages": HELLO, "no_such_field": 1}
        assert "no_such_field" in worker.ask("a", body, "/v1/messages/count_tokens").json()["warnings"][0]


def test_a_client_of_moebox_serve_cannot_name_a_tenant():
    with started() as server:
        worker = Worker(server.http, None)
        assert [worker.cached(tenant) for tenant in "ab"] == [0, 64]


@pytest.mark.parametrize("path", [CHAT, "/v1/messages/count_tokens"])
def test_a_flood_that_is_slow_to_prepare_waits_by_itself_and_is_dropped_with_its_clients(path, monkeypatch):
    def prepare(prompt, *rest):
        if prompt.messages[0]["content"] == "flood":
            begun.append(prompt)
            assert gate.wait(60)
        return real(prompt, *rest)

    def service_ask(name):
        def counted(self, *arguments):
            admitted.append(name)
            return original(self, *arguments)

        original = getattr(Service, name)
        monkeypatch.setattr(Service, name, counted)

    real, begun, admitted, gate = service_module.prepare, [], [], threading.Event()
    monkeypatch.setattr(service_module, "prepare", prepare)
    service_ask("ask" if path == CHAT else "prepare")
    flood = {"model": "tiny", "messages": [{"role": "user", "content": "flood"}]}
    with working() as worker:
        try:
            for _ in range(1 + MAX_WAITING):
                worker.send("a", flood, path)
            wait_for(lambda: len(admitted) == 1 + MAX_WAITING)
            assert worker.ask("a", flood, path).status_code == 429
            assert worker.ask("b", SHORT).is_success and worker.http.get("/status").is_success
            worker.clients.close()
            assert worker.http.get("/health").is_success  # by now the server has seen them go
        finally:
            gate.set()
        wait_for(lambda: worker.ask("a", SHORT).is_success)
    assert len(begun) == 1


def test_large_bodies_fill_a_tenants_queue_sooner():
    with started(max_batch=1) as server, contextlib.ExitStack() as clients:
        server.script.gate.clear()
        for count in range(1, 6):
            clients.enter_context(server.send(user="x" * 12 * MIB))
            wait_for(lambda count=count: len(server.disconnected) == count)
        assert server.ask(COMPLETIONS).status_code == 429


@pytest.mark.slow
def test_a_slow_schema_holds_up_no_other_request_and_ends_with_its_client(monkeypatch):
    def trials():
        return [pid for pid in children_of(os.getpid()) if pid not in before]

    monkeypatch.setattr(grammar, "MAX_PATTERN_SECONDS", 600)
    with working() as worker:
        assert worker.ask("a", SHORT).is_success
        before = children_of(os.getpid())
        worker.send("a", held_to(ENDLESS))
        (trial,) = wait_for(trials)
        assert worker.ask("a", SHORT).is_success
        assert worker.ask("b", held_to({"type": "string", "pattern": "^a+$"})).is_success
        assert trials() == [trial]
        worker.clients.close()
        assert worker.ask("a", held_to({"type": "integer"})).is_success and not trials()


@pytest.mark.slow
def test_a_slow_chat_does_not_hold_another_tenants_template(monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 600)
    loops = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    source = "{% if messages[0].content == 'flood' %}" + loops + "{% endif %}x"
    with working(chat_template=source) as worker:
        before = children_of(os.getpid())
        worker.send("a", {"messages": [{"role": "user", "content": "flood"}]})
        (sandbox,) = wait_for(lambda: set(children_of(os.getpid())) - set(before))
        try:
            assert worker.ask("b", SHORT).is_success
        finally:
            os.kill(sandbox, 9)


def test_a_pattern_that_one_tenant_has_tried_is_no_quicker_for_another(monkeypatch):
    def popen(*_, **__):
        raise TimeoutError

    loaded = load_model(tiny_gguf("llama"), planned(tiny_gguf("llama"))[2], Settings(), lambda *_: None)
    text = "start: " + grammar.json_rule({"type": "string", "pattern": "^a+$"})
    loaded.grammars.lark(text, b"a")
    monkeypatch.setattr(grammar.subprocess, "Popen", popen)
    loaded.grammars.lark(text, b"a")
    with pytest.raises(TimeoutError):
        loaded.grammars.lark(text, b"b")
