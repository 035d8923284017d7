"""Life behind a reverse proxy: believing its headers, and keeping its prefix when it sends none."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import current_app, request, url_for
from werkzeug.exceptions import HTTPException

from appliance.services.settings import SettingsService

PREFIX = re.compile(r"(/[\w~@+-][\w.~@+-]*)*", re.ASCII)  # never `//host` or `/..`
MAX_PREFIX_PARTS = 16


def forwarded(app: WSGIApplication, settings: SettingsService) -> WSGIApplication:
    """The scheme and the prefix shape only the sender's own reply, so anyone may give them. The others open doors."""

    def call(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if _first(environ.get("HTTP_X_FORWARDED_PROTO", "")) == "https":
            environ["wsgi.url_scheme"] = "https"
        if PREFIX.fullmatch(prefix := _first(environ.get("HTTP_X_FORWARDED_PREFIX", "")).rstrip("/")) and prefix:
            environ["SCRIPT_NAME"] = prefix
        proxies = settings.current.trusted_proxies
        if _is_among(environ.get("REMOTE_ADDR", ""), proxies):
            # Each proxy appends its peer. What stands before the nearest stranger is that stranger's invention.
            hops = environ.get("HTTP_X_FORWARDED_FOR", "").replace(",", " ").split()
            while hops and _is_among(environ["REMOTE_ADDR"], proxies):
                environ["REMOTE_ADDR"] = hops.pop()
            if host := _first(environ.get("HTTP_X_FORWARDED_HOST", "")):
                environ["HTTP_HOST"] = host
        return app(environ, start_response)

    return call


def reachable(address: str) -> str:
    """One of this app's addresses, in a form that also holds under a prefix that the proxy does not mention."""
    if not address.startswith("/"):
        return address
    root: str = request.environ.get(__name__) or request.environ.setdefault(__name__, _root())  # once for a whole page
    return root + address[1:]


def own_page(address: str) -> str | None:
    """The page of this app that an address names. It is built anew from its route, so it cannot leave the site."""
    with contextlib.suppress(ValueError, HTTPException):
        parts = urlsplit(address)
        path = unquote(parts.path.removeprefix(_prefix_of(address)))
        endpoint, values = current_app.url_map.bind("").match(path, "GET")
        query = urlencode(parse_qsl(parts.query, keep_blank_values=True))
        return url_for(endpoint, **values) + (f"?{query}" if query else "")
    return None


def _root() -> str:
    if request.script_root:
        return "/"
    if "HX-Request" in request.headers:
        # A fragment's links are resolved against the page that it joins, and not against its own address.
        return _prefix_of(request.headers.get("HX-Current-URL", "")) + "/"
    # The browser counts the slashes that it sent, and %2F is not one.
    sent = request.environ.get("RAW_URI", request.path).partition("?")[0]
    depth = (sent if sent.startswith("/") else request.path).count("/") - 1
    return "../" * depth or "./"


def _prefix_of(page: str) -> str:
    """The least that must be taken from the front of a page's path to leave one of this app's."""
    with contextlib.suppress(ValueError):
        parts, routes = urlsplit(page).path.split("/"), current_app.url_map.bind("")
        for count in range(1, min(len(parts), MAX_PREFIX_PARTS)):
            prefix, path = "/".join(parts[:count]), unquote("/" + "/".join(parts[count:]))
            if PREFIX.fullmatch(prefix) and (routes.test(path, "GET") or routes.test(path, "POST")):
                return prefix
    return ""


def _first(values: str) -> str:
    return values.partition(",")[0].strip()


def _is_among(address: str, networks: tuple[str, ...]) -> bool:
    with contextlib.suppress(ValueError):
        return any(ipaddress.ip_address(address) in ipaddress.ip_network(each, strict=False) for each in networks)
    return False
