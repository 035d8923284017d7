"""Sockets, and the threaded HTTP server on them.

Waitress reads requests and holds unsent replies on one thread of its own, so a slow client occupies no other.
"""

import errno
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import waitress  # type: ignore[import-untyped]
from flask import Flask

from engine.errors import MoeboxError
from engine.places import Places
from engine.scheduler.generator import MAX_WAITING
from engine.server.http.heads import MAX_HEAD_BYTES, Channel
from engine.server.http.limits import SILENT_CLIENT_SECONDS
from engine.server.service import Service
from engine.server.spec import MAX_BODY_BYTES
from engine.units import GIB

SPARE_THREADS = 8  # answer /health and 429 while every place in the queue is taken
MAX_CONNECTIONS = 900  # under the usual limit of 1,024 descriptors
# Up to here a body is read before it is refused, since most clients look for no answer while they are sending.
READ_BODY_BYTES = 4 * MAX_BODY_BYTES


def bind_port(host: str, port: int) -> socket.socket:
    try:
        # Where a name has both kinds of address, clients are surest to try IPv4.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise MoeboxError(
                f"port {port} on {host} is in use", "stop what uses it, or pass another --port"
            ) from error
        raise MoeboxError(f"cannot listen on {host!r:.80}, port {port} ({error})", "check --host and --port") from error
    # Connections inherit this: a peer that takes no bytes for so long is dropped, and its request is cancelled.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_CLIENT_SECONDS)
    return listener


def bind_path(path: Path) -> socket.socket:
    try:
        if path.is_socket():
            path.unlink()  # left by an earlier worker
        return socket.create_server(str(path), family=socket.AF_UNIX)
    except OSError as error:
        remedy = "use a path of under 108 bytes in a folder that can be written"
        raise MoeboxError(f"cannot listen on {path} ({error})", remedy) from error


def client_disconnected(environ: Mapping[str, Any]) -> Callable[[], bool]:
    """A check that any thread may call, and that costs no system call."""
    check: Callable[[], bool] = environ.get("waitress.client_disconnected", lambda: False)
    return check


@contextmanager
def http_server(app: Flask, listener: socket.socket, max_batch: int) -> Iterator[None]:
    """Answers on other threads while the block runs, and then closes the socket."""
    channels: dict[int, object] = {}
    server = waitress.create_server(
        app,
        map=channels,
        sockets=[listener],
        ident="moebox",
        threads=Places.in_all(max_batch + MAX_WAITING) + SPARE_THREADS,
        connection_limit=MAX_CONNECTIONS,
        channel_timeout=SILENT_CLIENT_SECONDS,
        cleanup_interval=1,  # how late that may be noticed
        channel_request_lookahead=1,  # keeps reading during a request, which is how a disconnect is seen
        max_request_header_size=MAX_HEAD_BYTES,
        max_request_body_size=READ_BODY_BYTES,
        # Never a temporary file: the disk may be full, and prompts are private.
        inbuf_overflow=READ_BODY_BYTES,
        outbuf_overflow=GIB,
        recv_bytes=1 << 16,
        asyncore_use_poll=True,
    )
    server.channel_class = partial(Channel, app)
    thread = threading.Thread(target=server.run, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown(timeout=1)  # the last replies are still being written
        server.trigger.pull_trigger(lambda: waitress.wasyncore.close_all(channels))
        thread.join()


@contextmanager
def serving(service: Service, app: Flask, listener: socket.socket) -> Iterator[None]:
    """For a process's main thread: starts the service behind a socket. SIGTERM and SIGINT end the block quietly."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("waitress").setLevel(logging.ERROR)
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with http_server(app, listener, service.plan.max_batch), service:
            yield
