"""One HTTP request to a worker, straight over its unix socket: no proxy setting can come between."""

import contextlib
import http.client
import select
import socket
import threading

BROKEN = (OSError, http.client.HTTPException)


class WorkerCall:
    """Each step raises one of BROKEN if the worker is not there, or goes away."""

    def __init__(self, timeout: float | None = None) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout)
        self._connection = http.client.HTTPConnection("worker")

    def send(self, address: str, method: str, path: str, body: bytes | None = None) -> None:
        self._socket.connect(address)
        self._connection.sock = self._socket.dup()  # http.client closes its socket when it sees fit
        self._connection.request(method, path, body, {"Content-Type": "application/json"})

    def response(self) -> http.client.HTTPResponse:
        return self._connection.getresponse()

    def end_with(self, client: socket.socket) -> None:
        """Hangs up on the worker as soon as this client leaves, though nothing is being written to it."""
        threading.Thread(target=_watch, args=(client.dup(), self._socket.dup()), name="watch", daemon=True).start()

    def close(self) -> None:
        _hang_up(self._socket)
        self._connection.close()


def _watch(client: socket.socket, worker: socket.socket) -> None:
    with client:
        poll = select.poll()
        poll.register(client, select.POLLRDHUP)
        poll.register(worker, select.POLLHUP)  # the call has ended
        poll.poll()
    _hang_up(worker)


def _hang_up(worker: socket.socket) -> None:
    with worker, contextlib.suppress(OSError):
        worker.shutdown(socket.SHUT_RDWR)
