"""A connection past the limit waits, and a silent one is closed, at the daemon and at `moebox serve` alike."""

import contextlib
import select
import socket
import sys

import pytest

from engine.server.http import limits
from engine.server.http.access import require_key
from tests.support.daemon import MOEBOX, running_daemon, wait_for
from tests.support.scripted import started

LIMIT = 4
BEGINNING, END = b"GET /health HTTP/1.1\r\n", b"Host: localhost\r\nConnection: close\r\n\r\n"
ANSWER = b"HTTP/1.1 200"


@pytest.fixture(params=["daemon", "serve"])
def port_with(request, tmp_path, monkeypatch):
    """Starts a server with other limits."""

    def start(**changed):
        if request.param == "daemon":
            code = f"from engine.server.http import limits; vars(limits).update({changed}); import appliance.__main__"
            server = running_daemon(tmp_path, moebox=(sys.executable, "-c", code))
        else:
            for name, value in changed.items():
                monkeypatch.setattr(limits, name, value)
            server = started(guard=lambda app: require_key(app, "secret"))
        return stack.enter_context(server).http.base_url.port

    with contextlib.ExitStack() as stack:
        yield start


def sending(port, data):
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(data)
    return client


def is_answered(client):
    with client:
        return client.recv(len(ANSWER)) == ANSWER


def test_one_past_the_limit_waits_however_many_have_come_and_gone(port_with):
    port = port_with(MAX_CONNECTIONS=LIMIT, SLOW_HEAD_SECONDS=600)
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(sending(port, BEGINNING)) for _ in range(LIMIT - 1)]
        assert all(is_answered(sending(port, BEGINNING + END)) for _ in range(2 * LIMIT))
        last, past = (stack.enter_context(sending(port, data)) for data in (BEGINNING, BEGINNING + END))
        assert not select.select([past], [], [], 0.3)[0]
        last.close()
        assert is_answered(past)
        for client in held:
            client.sendall(END)
        assert all(map(is_answered, held))


@pytest.mark.parametrize("port_with", [pytest.param("daemon", marks=pytest.mark.slow), "serve"], indirect=True)
def test_unfinished_requests_make_way_for_a_whole_one(port_with):
    port = port_with(MAX_CONNECTIONS=LIMIT, SLOW_HEAD_SECONDS=0.2)
    posted = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\nk"
    for beginning in (b"", BEGINNING, BEGINNING + b"x-api-key: secret\r\n", posted % b"/login"):
        with contextlib.ExitStack() as stack:
            for _ in range(LIMIT):
                stack.enter_context(sending(port, beginning))
            assert is_answered(sending(port, BEGINNING + END))


def test_a_request_that_is_being_answered_never_makes_way(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", LIMIT)
    monkeypatch.setattr(limits, "SLOW_HEAD_SECONDS", 0.2)
    with started() as server, contextlib.ExitStack() as stack:
        server.script.gate.clear()
        oldest, port = stack.enter_context(server.send()), server.http.base_url.port
        wait_for(lambda: server.script.steps)
        for _ in range(LIMIT):
            stack.enter_context(sending(port, BEGINNING))
        assert is_answered(sending(port, BEGINNING + END))
        server.script.gate.set()
        assert is_answered(oldest)


@pytest.mark.slow
def test_a_client_that_falls_silent_in_mid_request_is_dropped(port_with):
    port = port_with(SILENT_CLIENT_SECONDS=4)
    with sending(port, BEGINNING) as silent:
        assert silent.recv(1) == b""
    assert is_answered(sending(port, BEGINNING + END))


@pytest.mark.slow
def test_a_daemon_that_may_open_few_files_takes_fewer_connections_and_says_so(tmp_path):
    files = 256
    with running_daemon(tmp_path, moebox=("sh", "-c", f'ulimit -n {files} && exec "$@"', "sh", *MOEBOX)) as daemon:
        with contextlib.ExitStack() as stack:
            for _ in range(files):
                stack.enter_context(sending(daemon.http.base_url.port, BEGINNING))
            assert is_answered(sending(daemon.http.base_url.port, BEGINNING + END))
        assert f"may open only {files} files" in daemon.http.get("/api/v1/logs").text
