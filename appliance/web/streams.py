"""Responses that go on for as long as their client stays."""

import threading
from collections.abc import Iterator
from itertools import takewhile

from flask import Response

from engine.server.errors import ApiError
from engine.server.http.client import current_client

UNBUFFERED = {"X-Accel-Buffering": "no"}  # for nginx
MAX_FOLLOWERS = 64  # each holds a connection and a thread

_places = threading.Semaphore(MAX_FOLLOWERS)


def live(pieces: Iterator[str], mimetype: str) -> Response:
    """Sends each piece at once, until the client leaves. While it has nothing, `pieces` must go on yielding ""."""
    if not _places.acquire(blocking=False):
        raise ApiError(429, "queue_full", f"{MAX_FOLLOWERS} logs are already being followed", "close one of them")
    client = current_client()
    response = Response(takewhile(lambda _: not client.has_left(), pieces), mimetype=mimetype, headers=UNBUFFERED)
    response.call_on_close(_places.release)
    return response
