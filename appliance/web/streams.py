"""What a long response needs. gunicorn sees a client leave only when a write fails, so its socket is watched."""

import select
import socket
import threading
from collections.abc import Iterator

from flask import Response, request

from engine.server.errors import ApiError

UNBUFFERED = {"X-Accel-Buffering": "no"}  # for nginx
MAX_FOLLOWERS = 64  # each holds one of the threads that are kept for the console and /health

_places = threading.Semaphore(MAX_FOLLOWERS)


def client_socket() -> socket.socket | None:
    return request.environ.get("gunicorn.socket")


def live(pieces: Iterator[str], mimetype: str) -> Response:
    """Sends each piece at once, until the client leaves. While it has nothing, `pieces` must go on yielding ""."""
    if not _places.acquire(blocking=False):
        raise ApiError(429, "queue_full", f"{MAX_FOLLOWERS} logs are already being followed", "close one of them")
    client = client_socket()

    def while_watched() -> Iterator[str]:
        for piece in pieces:
            if client and has_left(client):
                return
            yield piece

    response = Response(while_watched(), mimetype=mimetype, headers=UNBUFFERED)
    response.call_on_close(_places.release)
    return response


def has_left(client: socket.socket) -> bool:
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))
