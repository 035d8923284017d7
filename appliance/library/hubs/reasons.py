"""The reason that a hub gives for an error status."""

import contextlib
import json

import httpx

MAX_BODY_BYTES = 1 << 16
FIELDS = ("error", "errors", "error_description", "message", "Message", "detail")


def read_reason(response: httpx.Response) -> str:
    """Empty where there is none, or only a web page."""
    told: str = response.headers.get("X-Error-Message", "")
    if told or "html" in response.headers.get("Content-Type", ""):
        return told
    body = b""
    with contextlib.suppress(httpx.RequestError):
        for data in response.iter_bytes():
            if len(body := body + data) > MAX_BODY_BYTES:
                break
    try:
        return _message(json.loads(body))
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def _message(value: object) -> str:
    if isinstance(value, dict):
        value = [value[field] for field in FIELDS if field in value]
    if isinstance(value, list):
        return "; ".join(filter(None, map(_message, value)))
    return value if isinstance(value, str) else ""
