"""The daemon's Flask application, without the console."""

from importlib.metadata import version
from typing import Any

from flask import Flask
from flask.json.provider import DefaultJSONProvider
from flask_openapi.openapi import OpenAPI

from appliance.access import protect
from appliance.services import Services
from appliance.web.control import PREFIX, SECURITY_SCHEMES, NameConverter, control_api, refuse_invalid
from appliance.web.gateway import gateway
from appliance.web.problems import Problem, answer_errors
from engine.server.spec import MAX_BODY_BYTES


class _Json(DefaultJSONProvider):
    def loads(self, s: str | bytes, **options: Any) -> Any:
        try:
            return super().loads(s, **options)
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error


def create_app(services: Services, key: str, session_secret: str) -> Flask:
    app = OpenAPI(
        "moebox",
        info={"title": "Moebox control API", "version": version("moebox")},
        security_schemes=SECURITY_SCHEMES,
        validation_error_status=400,
        validation_error_model=Problem,
        validation_error_callback=refuse_invalid,
        doc_ui=False,
        static_folder=None,
    )
    app.json = _Json(app)
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES, MAX_FORM_MEMORY_SIZE=MAX_BODY_BYTES)
    app.url_map.converters["name"] = NameConverter
    app.url_map.merge_slashes = False
    protect(app, key, session_secret, public={"health"})
    answer_errors(app)
    app.register_api(control_api(services))
    app.register_blueprint(gateway(services))
    app.add_url_rule("/health", "health", lambda: {"status": "ok"})
    app.add_url_rule(f"{PREFIX}/openapi.json", "openapi", lambda: app.api_doc)
    return app
