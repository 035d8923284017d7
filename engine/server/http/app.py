"""The Flask app of one model."""

import logging
import traceback
from collections.abc import Callable
from typing import Any

from flask import Flask, Response, jsonify, request
from werkzeug.exceptions import HTTPException

from engine.server.errors import ApiError, error_body
from engine.server.http.limits import body_too_large
from engine.server.protocols.routes import PROTOCOLS, routes
from engine.server.service import REPORT, Service
from engine.server.spec import MAX_BODY_BYTES

log = logging.getLogger(__name__)


class _DiscreetFlask(Flask):
    def log_exception(self, exc_info: Any) -> None:
        """Says where and what kind, and leaves out the exception's own words, which may quote a prompt."""
        kind, _, trace = exc_info
        log.error("a request met a bug:\n%s%s", "".join(traceback.format_tb(trace)), kind.__name__)


def create_app(service: Service, identify: Callable[[], bytes] = bytes) -> Flask:
    """`identify` gives the tenant of the request at hand. By default there is only one."""
    app = _DiscreetFlask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.register_blueprint(routes(service, identify))
    app.register_error_handler(ApiError, _refuse)
    app.register_error_handler(HTTPException, _refuse_http)

    @app.get("/health")
    def health() -> Response:
        service.require_ready()
        return jsonify(status="ok")

    return app


def _refuse(error: ApiError) -> Response:
    response = jsonify(error_body(request.path, error.status, str(error), error.code, error.param))
    response.status_code = error.status
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _refuse_http(error: HTTPException) -> Response:
    status = error.code or 500
    if status == 413:
        return _refuse(body_too_large())
    cause = f"{request.method} {request.path:.80} got {status} {error.name}"
    remedy = REPORT if status >= 500 else f"use GET /v1/models, or POST to one of {', '.join(PROTOCOLS)}"
    response = _refuse(ApiError(status, error.name.lower().replace(" ", "_"), cause, remedy))
    response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
    return response
