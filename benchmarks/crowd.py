"""Many clients at once, of which some never read and some vanish."""

import json
import socket
import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse
from urllib.parse import urlsplit

PATIENCE_SECONDS = 300
HABITS = ("streams", "waits", "streams", "never reads", "waits", "vanishes", "streams", "vanishes midway")


def post(url: str, key: str, body: Mapping[str, object]) -> socket.socket:
    """Asks for a completion on a bare socket, and reads nothing."""
    address, data = urlsplit(url), json.dumps(body).encode()
    client = socket.create_connection((address.hostname, address.port or 80), PATIENCE_SECONDS)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\nConnection: close\r\n\r\n"
    )
    client.sendall(head.encode() + data)
    return client


def crowd(url: str, key: str, bodies: Sequence[Mapping[str, object]], meanwhile: Callable[[], None]) -> Counter[str]:
    """Sends every body at once, calls `meanwhile` until those who read are done, and counts how the requests ended.

    Last of all, it looks at what was left for those who never read.
    """

    def visit(body: Mapping[str, object], habit: str) -> str | socket.socket:
        client = post(url, key, {**body, "stream": habit not in ("waits", "vanishes")})
        if habit == "never reads":
            return deaf.enter_context(client)
        with client:
            if habit in ("streams", "waits"):
                return _ending(client)
            if habit == "vanishes midway":
                client.recv(1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # closes with a reset
            return "vanished"

    with ExitStack() as deaf, ThreadPoolExecutor(len(bodies)) as pool:
        visits = [pool.submit(visit, body, HABITS[index % len(HABITS)]) for index, body in enumerate(bodies)]
        meanwhile()
        while not all(each.done() for each in visits):
            meanwhile()
        return Counter(end if isinstance(end := each.result(), str) else _ending(end) for each in visits)


def _ending(client: socket.socket) -> str:
    with HTTPResponse(client) as response:
        response.begin()
        text = response.read().decode()
    if response.status == 429 and response.headers["Retry-After"]:
        return "429"
    if response.status == 200 and any(
        f'"finish_reason":"{why}"' in text.replace(" ", "") for why in ("stop", "length")
    ):
        return "reply"
    return f"{response.status} {text[-200:]}"
