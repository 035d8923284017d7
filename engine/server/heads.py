"""Makes waitress judge a request's head as the daemon does, and refuse in the protocol's own form."""

import json
from http import HTTPStatus
from typing import Any

from waitress.channel import HTTPChannel  # type: ignore[import-untyped]
from waitress.parser import HTTPRequestParser  # type: ignore[import-untyped]

from engine.server.errors import ApiError, error_body
from engine.server.limits import MAX_HEADERS, MAX_LINE_BYTES, address_too_long, body_too_large, headers_too_large

MAX_HEAD_BYTES = (1 + MAX_HEADERS) * (MAX_LINE_BYTES + 2) + 3


class _Refusal:
    """In the shape of waitress's own errors."""

    def __init__(self, error: ApiError, head: bytes) -> None:
        path = head.partition(b" ")[2].partition(b" ")[0].partition(b"?")[0].decode("latin-1")
        self._status = HTTPStatus(error.status)
        self._body = json.dumps(error_body(path, error.status, str(error), error.code)).encode()

    def to_response(self, _: str) -> tuple[str, list[tuple[str, str]], bytes]:
        return f"{self._status.value} {self._status.phrase}", [("Content-Type", "application/json")], self._body


class _Parser(HTTPRequestParser):  # type: ignore[misc]
    _head = b""
    error: Any

    def received(self, data: bytes) -> int:
        was_in_head = not self.headers_finished
        consumed: int = super().received(data)
        if was_in_head:
            self._head = (self._head + data[:consumed]).lstrip()
        if (self.error or (was_in_head and self.headers_finished)) and (error := self._fault()):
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
    parser_class = _Parser
