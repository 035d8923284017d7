"""Who may use a model that is served on a port."""

import hmac
import ipaddress
import re
from collections.abc import Callable

from flask import Flask, request
from werkzeug.datastructures import Headers

from engine.server.errors import ApiError
from engine.server.http.keys import presented_key

HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_GATE = "moebox.gate"  # among an app's extensions


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_key(app: Flask, key: str) -> None:
    def check(headers: Headers) -> None:
        # WSGI hands a header's bytes over as Latin-1.
        presented = (presented_key(headers) or "").encode("latin-1")
        if not hmac.compare_digest(presented, key.encode()):
            cause = "the key is wrong" if presented else "this server wants a key"
            raise ApiError(401, "invalid_api_key", cause, "send its MOEBOX_API_KEY as `Authorization: Bearer KEY`")

    _install(app, check, "health")


def require_local(app: Flask) -> None:
    """With no key, a web page could post to loopback from the user's browser, or rebind its own name to it."""

    def check(headers: Headers) -> None:
        host, origin = headers.get("Host", "localhost"), headers.get("Origin")
        match = HOST_HEADER.fullmatch(host)
        if not match or not is_loopback(match["ipv6"] or match["name"]):
            cause = f"a server with no key does not answer to the name {host!r:.80}"
            raise ApiError(403, "foreign_host", cause, "use localhost, or start it with MOEBOX_API_KEY set")
        if origin not in (None, f"http://{host}"):
            cause = f"a server with no key does not answer pages from {origin!r:.80}"
            raise ApiError(403, "foreign_origin", cause, "start it with MOEBOX_API_KEY set")

    _install(app, check)


def denial_of(app: Flask, headers: Headers) -> ApiError | None:
    """What the app will answer to these headers on any route that reads a body."""
    try:
        if gate := app.extensions.get(_GATE):
            gate(headers)
    except ApiError as error:
        return error.with_traceback(None)
    return None


def _install(app: Flask, gate: Callable[[Headers], None], *public: str) -> None:
    app.extensions[_GATE] = gate

    @app.before_request
    def check() -> None:
        if request.endpoint not in public:
            gate(request.headers)
