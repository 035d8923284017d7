"""Serves the application with gunicorn's threaded worker, in this process.

There is no gunicorn master. One would fork a second supervisor on SIGHUP, and leave this one behind when killed.
"""

import contextlib
import errno
import json
import logging
import os
import resource
import signal
import socket
import struct
from collections.abc import Callable
from typing import Any

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.http.errors import LimitRequestHeaders, LimitRequestLine, ParseException
from gunicorn.workers.gthread import ThreadWorker

from appliance.web.gateway import MAX_RELAYS
from appliance.web.problems import PROBLEM_TYPE, Problem
from engine.errors import MoeboxError
from engine.places import Places
from engine.server.errors import ApiError, openai_error
from engine.server.http.limits import (
    MAX_HEADERS,
    MAX_LINE_BYTES,
    SILENT_CLIENT_SECONDS,
    address_too_long,
    headers_too_large,
)

# So that inference can never take those that answer the console and /health.
THREADS = Places.in_all(MAX_RELAYS) + 128
MAX_CONNECTIONS = 1000
FILES_A_CONNECTION = 4  # its own, a relay's to its worker, and a share of those for logs, the store and downloads
IN_MEMORY = "/dev/shm"  # gunicorn makes a file to signal its master by, and the disk may be full

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=THREADS)
    except (OSError, UnicodeError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise MoeboxError(f"port {port} is in use on {host}", "stop what uses it, or give --port") from error
        if isinstance(error, PermissionError):
            raise MoeboxError(f"this user may not listen on port {port}", "give a --port above 1023") from error
        raise MoeboxError(f"cannot listen on {host} port {port} ({error})", "check --host and --port") from error
    # Accepted connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        listener.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENT_CLIENT_SECONDS, 0))
    # A client that vanishes sends no goodbye, and a reply that is not streamed would not notice for want of writes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        listener.setsockopt(socket.IPPROTO_TCP, option, SILENT_CLIENT_SECONDS // 4)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_CLIENT_SECONDS)
    return listener


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(app: Flask, listener: socket.socket, on_ready: Callable[[], None]) -> int:
    """Returns the SIGINT, SIGTERM or SIGHUP that ended it. Requests that are under way go on in their threads."""
    application = _Application(app)
    settings = {
        "threads": THREADS,
        "worker_connections": _make_room_for_connections(),
        "limit_request_line": MAX_LINE_BYTES,
        "limit_request_field_size": MAX_LINE_BYTES,
        "limit_request_fields": MAX_HEADERS,
        "keepalive": 30,
        "graceful_timeout": 0,
        "forwarded_allow_ips": "",  # proxies are the application's business
        "worker_tmp_dir": IN_MEMORY if os.access(IN_MEMORY, os.W_OK) else None,
        "loglevel": "warning",
        "post_worker_init": lambda _: on_ready(),
    }
    for name, value in settings.items():
        application.cfg.set(name, value)
    worker = _Worker(0, os.getppid(), [listener], application, 0, application.cfg, Logger(application.cfg))
    worker.init_process()
    return worker.ended_by


def _make_room_for_connections() -> int:
    """Returns how many there is room for. gunicorn ends if it accepts one for which it may open no file."""
    wanted = MAX_CONNECTIONS * FILES_A_CONNECTION
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))
    if hard >= wanted:
        return MAX_CONNECTIONS
    connections = hard // FILES_A_CONNECTION
    log.warning(
        "the daemon may open only %d files, so it takes %d connections at once: raise `ulimit -Hn` to %d",
        hard,
        connections,
        wanted,
    )
    return connections


def _unreadable(error: Exception) -> ApiError:
    if isinstance(error, LimitRequestLine):
        return address_too_long()
    if isinstance(error, LimitRequestHeaders):
        return headers_too_large()
    cause = f"the request is not valid HTTP ({type(error).__name__})"
    return ApiError(400, "invalid_http", cause, "check the client, and that the address begins with http://")


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, app: Flask) -> None:
        super().__init__()
        self.callable = app

    def load_config(self) -> None:
        """Nothing is read from the command line, the environment or a file."""


class _Worker(ThreadWorker):  # type: ignore[misc]
    ended_by: int = signal.SIGTERM

    def handle_exit(self, sig: int, frame: Any) -> None:
        self.ended_by = sig
        super().handle_exit(sig, frame)

    def init_signals(self) -> None:
        signal.signal(signal.SIGINT, self.handle_exit)
        signal.signal(signal.SIGTERM, self.handle_exit)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self.handle_exit)

    def handle(self, conn: Any) -> Any:
        """gunicorn would close on the thread that accepts, and wait there for 2 s on a client that is not reading."""
        if not (keep_alive := super().handle(conn)):
            conn.close(graceful=True)
            conn.close = lambda graceful=False: None  # a second would fail, and be counted as two connections gone
        return keep_alive

    def handle_request(self, req: Any, conn: Any) -> Any:
        try:
            return super().handle_request(req, conn)
        except (BlockingIOError, TimeoutError):
            return False  # a silent client is dropped, and deserves no traceback

    def handle_error(self, req: Any, client: socket.socket, addr: Any, exc: Exception) -> None:
        """gunicorn would refuse in HTML, and log a line of the request, where a key may be."""
        if req is not None or not isinstance(exc, ParseException):
            super().handle_error(req, client, addr, exc)
            return
        error = _unreadable(exc)
        problem = Problem.at(error.status, error)
        # The path is not known, and the SDKs read `error`.
        body = json.dumps(problem.model_dump() | openai_error(error.status, str(error), error.code))
        head = f"HTTP/1.1 {problem.status} {problem.title}\r\nConnection: close\r\nContent-Type: {PROBLEM_TYPE}"
        with contextlib.suppress(OSError):
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def notify(self) -> None:
        """There is no master to tell, and a write that failed would end the daemon."""

    def is_parent_alive(self) -> bool:
        return True
