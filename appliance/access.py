"""Who may call what. Every route, known or not, needs the admin key or a session, unless it is named as public.

A session is the console's: a signed cookie that `log_in` sets. A request that changes something with it must come
from this site, and carry `csrf_token()` in the X-CSRF-Token header or the csrf_token form field.
"""

import hashlib
import hmac
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

from flask import Flask, Response, current_app, redirect, request, session, url_for
from werkzeug.wrappers import Response as AnyResponse

from appliance.errors import Forbidden, Throttled, Unauthorized
from engine.server.keys import presented_key

CSRF_HEADER = "X-CSRF-Token"
CSRF_FIELD = "csrf_token"
SESSION_LIFETIME = timedelta(days=30)
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
API_PREFIXES = ("/api/", "/v1/")
WRONG_LOGINS = 10  # from one address, in one window
LOGIN_WINDOW_SECONDS = 60
WHERE_IS_THE_KEY = "use MOEBOX_API_KEY if the daemon was given one, or else admin.key in its data folder"

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, a browser would send our own forms with `Origin: null`
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class LoginThrottle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._wrong: deque[tuple[float, str | None]] = deque()

    def attempt(self, address: str | None, correct: bool) -> None:
        """Refuses even the right key from an address that is guessing, or the refusal would slow nobody down."""
        with self._lock:
            now = self._clock()
            while self._wrong and self._wrong[0][0] <= now - LOGIN_WINDOW_SECONDS:
                self._wrong.popleft()
            times = [when for when, who in self._wrong if who == address]
            if len(times) >= WRONG_LOGINS:
                wait = math.ceil(times[0] + LOGIN_WINDOW_SECONDS - now)
                raise Throttled(f"there were {len(times)} wrong logins in a minute", f"try again in {wait} seconds")
            if not correct:
                self._wrong.append((now, address))


@dataclass
class _Guard:
    key: str
    public: set[str]  # endpoints
    login: str | None = None
    throttle: LoginThrottle = field(default_factory=LoginThrottle)


def protect(app: Flask, key: str, session_secret: str, public: set[str]) -> None:
    app.extensions[__name__] = _Guard(key, public)
    # Changing the admin key ends every session.
    app.secret_key = hmac.digest(session_secret.encode(), key.encode(), "sha256")
    app.config.update(
        # Browsers share cookies among a host's ports, so each install has a name of its own.
        SESSION_COOKIE_NAME=f"moebox_{hashlib.sha256(session_secret.encode()).hexdigest()[:8]}",
        SESSION_COOKIE_HTTPONLY=True,
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_REFRESH_EACH_REQUEST=False,
        PERMANENT_SESSION_LIFETIME=SESSION_LIFETIME,
    )
    app.add_template_global(csrf_token)
    app.before_request(_check_request)
    app.after_request(_add_headers)


def register_login(app: Flask, *, page: str, assets: str) -> None:
    """Makes these two endpoints public, and sends a browser that has not logged in to the first."""
    guard: _Guard = app.extensions[__name__]
    guard.public |= {page, assets}
    guard.login = page


def log_in(key: str) -> None:
    """Starts a session, or raises Unauthorized or Throttled."""
    correct = _same(key.strip(), _guard().key)
    _guard().throttle.attempt(request.remote_addr, correct)
    if not correct:
        raise Unauthorized("that is not the admin key", WHERE_IS_THE_KEY)
    session.clear()
    session.permanent = True
    session[CSRF_FIELD] = secrets.token_urlsafe(32)


def log_out() -> None:
    session.clear()


def logged_in() -> bool:
    return CSRF_FIELD in session


def csrf_token() -> str:
    """Empty before the login, which needs none."""
    return str(session.get(CSRF_FIELD, ""))


def wants_page() -> bool:
    """Whether a browser is going to this address, and should be answered with a page."""
    return not request.path.startswith(API_PREFIXES) and "text/html" in request.headers.get("Accept", "")


def _check_request() -> AnyResponse | None:
    guard = _guard()
    if request.endpoint in guard.public:
        _check_origin()
    elif (key := presented_key(request.headers)) is not None:
        if not _same(key, guard.key):
            raise Unauthorized("the key is wrong", WHERE_IS_THE_KEY)
    elif logged_in():
        _check_origin()
        _check_csrf()
    else:
        return _send_to_login(guard.login)
    return None


def _send_to_login(login: str | None) -> AnyResponse:
    if login and not request.path.startswith(API_PREFIXES):
        if "HX-Request" in request.headers:  # htmx would follow a redirect, and swap the login into the page
            return Response(status=401, headers={"HX-Redirect": url_for(login)})
        if request.method == "GET" and wants_page():
            return redirect(url_for(login))
    raise Unauthorized("this needs a key", "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`")


def _check_origin() -> None:
    origin = request.origin
    # Sec-Fetch-Site holds behind a proxy that rewrites Host, but browsers send it only to HTTPS and loopback.
    if request.method in SAFE_METHODS or origin is None or request.headers.get("Sec-Fetch-Site") == "same-origin":
        return
    if origin.partition("://")[2] != request.host:
        raise Forbidden(
            f"the request came from a page at {origin!r:.200}, which is another site",
            "use the console itself; a proxy in front of it must pass the Host header on",
        )


def _check_csrf() -> None:
    if request.method in SAFE_METHODS:
        return
    if not _same(request.headers.get(CSRF_HEADER) or request.form.get(CSRF_FIELD, ""), csrf_token()):
        raise Forbidden("the page's CSRF token is missing or out of date", "reload the page")


def _add_headers(response: Response) -> Response:
    response.headers.update(SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    if response.status_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _guard() -> _Guard:
    guard: _Guard = current_app.extensions[__name__]
    return guard
