"""Docker takes calls and answers none. The engine is a stand-in, since a real one cannot be made to hang at will."""

import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from docker.transport import UnixHTTPAdapter

from appliance.workers.docker import connection, container
from appliance.workers.docker.container import ContainerWorker, Folder
from appliance.workers.logs import Log
from appliance.workers.runtime import drain
from tests.support.daemon import wait_for

LONG, BRIEF = 0.5, 0.05


@pytest.fixture
def is_answering(tmp_path, monkeypatch):
    event = threading.Event()

    class Engine(BaseHTTPRequestHandler):
        def answer(self):
            if not event.is_set():
                self.rfile.read()  # until the caller gives up
                return
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"ApiVersion": "1.41"}')

        do_GET = do_POST = do_DELETE = answer

    monkeypatch.chdir(tmp_path)  # a socket's address is short
    monkeypatch.setenv("DOCKER_HOST", "unix:///proc/self/cwd/engine")
    with socketserver.ThreadingUnixStreamServer("engine", Engine) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        event.set()
        yield event
        server.shutdown()


def test_a_stop_waits_once_for_an_engine_that_hangs_and_the_container_is_removed_later(
    is_answering, tmp_path, monkeypatch
):
    api, timeouts, send = connection.connect(), [], UnixHTTPAdapter.send

    def noted(self, request, **options):
        timeouts.append(options["timeout"])
        return send(self, request, **options)

    monkeypatch.setattr(UnixHTTPAdapter, "send", noted)
    monkeypatch.setattr(connection, "DOUBT_SECONDS", BRIEF)
    monkeypatch.setattr(container, "REMOVE_AGAIN_SECONDS", BRIEF)
    (folder := Folder(tmp_path / "worker")).path.mkdir()
    worker = ContainerWorker(api, "worker", folder, Log(tmp_path / "log"))
    api.timeout = LONG
    is_answering.clear()
    drain([worker], lambda: 0)
    worker.remove()
    assert timeouts[:4] == [LONG, BRIEF, BRIEF, BRIEF] and folder.path.exists()
    is_answering.set()
    wait_for(lambda: not folder.path.exists())
    assert api.timeout == connection.TIMEOUT_SECONDS
