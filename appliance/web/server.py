"""Serves the application with gunicorn's threaded worker, in this process.

There is no gunicorn master. One would fork a second supervisor on SIGHUP, and leave this one behind when killed.
"""

import errno
import os
import signal
import socket
import struct
from collections.abc import Callable

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.workers.gthread import ThreadWorker

from engine.errors import MoeboxError

THREADS = 256  # each open stream holds one
SILENT_CLIENT_SECONDS = 120  # in the middle of its request, or while a reply waits to be read


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=THREADS)
    except (OSError, UnicodeError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise MoeboxError(f"port {port} is in use on {host}", "stop what uses it, or give --port") from error
        raise MoeboxError(f"cannot listen on {host} port {port} ({error})", "check --host and --port") from error
    # Accepted connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        listener.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENT_CLIENT_SECONDS, 0))
    return listener


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(app: Flask, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Returns on SIGINT, SIGTERM or SIGHUP. Requests that are under way go on in their threads."""
    application = _Application(app)
    settings = {
        "threads": THREADS,
        "keepalive": 30,
        "graceful_timeout": 0,
        "loglevel": "warning",
        "post_worker_init": lambda _: on_ready(),
    }
    for name, value in settings.items():
        application.cfg.set(name, value)
    _Worker(0, os.getppid(), [listener], application, 0, application.cfg, Logger(application.cfg)).init_process()


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, app: Flask) -> None:
        super().__init__()
        self.callable = app

    def load_config(self) -> None:
        """Nothing is read from the command line, the environment or a file."""


class _Worker(ThreadWorker):  # type: ignore[misc]
    def init_signals(self) -> None:
        signal.signal(signal.SIGINT, self.handle_exit)
        signal.signal(signal.SIGTERM, self.handle_exit)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self.handle_exit)

    def is_parent_alive(self) -> bool:
        return True
