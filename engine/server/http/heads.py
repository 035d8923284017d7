"""Makes waitress judge a request's head as the daemon does, and refuse in the protocol's own form."""

import json
from functools import partial
from http import HTTPStatus
from typing import Any

from flask import Flask
from waitress.buffers import OverflowableBuffer  # type: ignore[import-untyped]
from waitress.channel import HTTPChannel  # type: ignore[import-untyped]
from waitress.parser import HTTPRequestParser  # type: ignore[import-untyped]
from werkzeug.datastructures import EnvironHeaders

from engine.server.errors import ApiError, error_body
from engine.server.http.access import denial_of
from engine.server.http.limits import MAX_HEADERS, MAX_LINE_BYTES, address_too_long, body_too_large, headers_too_large
from engine.server.spec import MAX_BODY_BYTES

MAX_HEAD_BYTES = (1 + MAX_HEADERS) * (MAX_LINE_BYTES + 2) + 3


class _Refusal:
    """In the shape of waitress's own errors."""

    def __init__(self, error: ApiError, head: bytes) -> None:
        path = head.partition(b" ")[2].partition(b" ")[0].partition(b"?")[0].decode("latin-1")
        self._status = HTTPStatus(error.status)
        self._body = json.dumps(error_body(path, error.status, str(error), error.code)).encode()

    def to_response(self, _: str) -> tuple[str, list[tuple[str, str]], bytes]:
        challenge = [("WWW-Authenticate", "Bearer")] if self._status == HTTPStatus.UNAUTHORIZED else []
        headers = [("Content-Type", "application/json"), *challenge]
        return f"{self._status.value} {self._status.phrase}", headers, self._body


class _Dropped(OverflowableBuffer):  # type: ignore[misc]
    """For a body that the app will refuse unread. It is still taken, so that its sender goes on to read the refusal."""

    def append(self, _: bytes) -> None:
        """Nothing is kept."""


class _Parser(HTTPRequestParser):  # type: ignore[misc]
    _head = b""
    _denial: ApiError | None = None
    error: Any

    def __init__(self, adjustments: object, app: Flask) -> None:
        super().__init__(adjustments)
        self._app = app

    def parse_header(self, head: bytes) -> None:
        super().parse_header(head)
        if self.body_rcv is not None:
            environ = {f"HTTP_{name}": value for name, value in self.headers.items()}
            self._denial = denial_of(self._app, EnvironHeaders(environ))
            if self._denial or self.content_length > MAX_BODY_BYTES:
                self.body_rcv.buf = _Dropped(0)

    def received(self, data: bytes) -> int:
        was_in_head = not self.headers_finished
        consumed: int = super().received(data)
        if was_in_head:
            self._head = (self._head + data[:consumed]).lstrip()
        error = self._fault() if self.error or (was_in_head and self.headers_finished) else None
        if self.chunked and self.body_bytes_received > MAX_HEAD_BYTES:  # waitress keeps a chunk's line, however long
            error = error or self._denial
        if error:
            self.error, self.completed, self.expect_continue = _Refusal(error, self._head), True, False
        return consumed

    def _fault(self) -> ApiError | None:
        line, *headers = self._head.rstrip().split(b"\r\n", MAX_HEADERS + 1)
        status = self.error.code if self.error else None
        if len(line) > MAX_LINE_BYTES:
            return address_too_long()
        if status == 431 or len(headers) > MAX_HEADERS or any(len(each) + 2 > MAX_LINE_BYTES for each in headers):
            return headers_too_large()
        if status == 413:
            return body_too_large()
        if status:  # its own words may quote a header, where a key may be
            remedy = "check the client, and that the address begins with http://"
            return ApiError(status, "invalid_http", "the request is not valid HTTP", remedy)
        return None


class Channel(HTTPChannel):  # type: ignore[misc]
    def __init__(self, app: Flask, *arguments: Any, **options: Any) -> None:
        self.parser_class = partial(_Parser, app=app)
        super().__init__(*arguments, **options)
