"""One HTTP request to a worker, straight over its unix socket: no proxy setting can come between."""

import http.client
import os
import select
import socket
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BROKEN = (OSError, http.client.HTTPException)


class WorkerCall:
    """Each step raises one of BROKEN if the worker is not there, or goes away, or if `client` leaves."""

    def __init__(self, timeout: float | None = None, client: socket.socket | None = None) -> None:
        self._socket = _OnBehalf(client) if client else socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout)
        self._connection = http.client.HTTPConnection("worker")
        self._connection.sock = self._socket

    def send(
        self,
        address: str,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, bytes] | None = None,
    ) -> None:
        # By descriptor, the path may be of any length, and a link in the socket's place leads nowhere.
        descriptor = os.open(address, os.O_PATH | os.O_NOFOLLOW)
        try:
            short, mode = Path(f"/proc/self/fd/{descriptor}"), os.fstat(descriptor).st_mode
            if stat.S_ISSOCK(mode) and not mode & stat.S_IWUSR:  # as `chmod -R a-w` on the data folder leaves it
                short.chmod(0o700)
            self._socket.connect(str(short))
        finally:
            os.close(descriptor)
        self._connection.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})

    def response(self) -> http.client.HTTPResponse:
        """The caller closes this too."""
        return self._connection.getresponse()

    def close(self) -> None:
        self._connection.close()


class _OnBehalf(socket.socket):
    """Stops waiting for the worker as soon as the client leaves, though nothing is being written to it."""

    def __init__(self, client: socket.socket) -> None:
        super().__init__(socket.AF_UNIX)
        self._poll = select.poll()
        self._poll.register(client, select.POLLRDHUP)
        self._poll.register(self, select.POLLIN)

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        if [ready for ready, _ in self._poll.poll()] != [self.fileno()]:
            raise OSError("the client left")  # on a ConnectionError, http.client would hang up before the caller does
        return super().recv_into(*arguments, **options)
