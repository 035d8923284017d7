"""What a long response needs. gunicorn sees a client leave only when a write fails, so its socket is watched."""

import select
import socket

from flask import request

UNBUFFERED = {"X-Accel-Buffering": "no"}  # for nginx


def client_socket() -> socket.socket | None:
    return request.environ.get("gunicorn.socket")


def has_left(client: socket.socket) -> bool:
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))
