"""What all routes of the control API share: their prefix, keys, names and refusals."""

from collections.abc import Sequence
from typing import Any, NoReturn, get_type_hints

from flask import Response, current_app, request
from flask_openapi.blueprint import APIBlueprint
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json
from werkzeug.routing import BaseConverter

from appliance.web.problems import PROBLEM_TYPE
from engine.errors import MoeboxError
from engine.server.http.limits import read_object
from engine.settings import Settings, parse_settings

PREFIX = "/api/v1"
SECURITY_SCHEMES: dict[str, Any] = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
PROBLEM = {"description": "A refusal", "content": {PROBLEM_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}}


class NameConverter(BaseConverter):
    """A name or a REF, slashes and all. No method has both `/models/NAME` and `/models/NAME/action`."""

    regex = ".+?"
    part_isolating = False


class ModelPath(BaseModel):
    name: str = Field(description="A model's name, or the REF that it was pulled from.")


def subject(name: str) -> APIBlueprint:
    api = APIBlueprint(
        f"control_{name}",
        __name__,
        url_prefix=PREFIX,
        abp_tags=[{"name": name}],
        abp_security=[{scheme: []} for scheme in SECURITY_SCHEMES],
        abp_responses={"400": PROBLEM, "default": PROBLEM},
        operation_id_callback=lambda *, name, **_: name,
    )
    api.before_request(_check_request)
    return api


def _check_request() -> None:
    """What a route does not read is refused, or a misplaced setting would be ignored in silence."""
    reads = get_type_hints(current_app.view_functions[request.endpoint or ""])
    known = reads["query"].model_fields if "query" in reads else {}
    for name in sorted(request.args.keys() - known):
        remedy = f"use one of {', '.join(known)}" if known else "leave it out"
        raise MoeboxError(f"this route has no parameter {name!r:.80}", remedy)
    body = request.get_data()
    if (read_object(body) if request.is_json and body else body.strip(b"{} \r\n")) and "body" not in reads:
        raise MoeboxError("this route takes no body", f"leave it out: {PREFIX}/docs says what each route takes")


def answer(view: BaseModel | Sequence[object], status: int = 200) -> Response:
    return Response(to_json(view), status, mimetype="application/json")


def refuse_invalid(error: ValidationError) -> NoReturn:
    mistake = error.errors()[0]
    if not mistake["loc"]:
        raise MoeboxError("the body is not a JSON object", "send one, with `Content-Type: application/json`")
    if error.title == Settings.__name__ and isinstance(request.json, dict):
        parse_settings(request.json)  # explains in the words that the flags use
    rule = mistake["msg"].removeprefix("Value error, ")
    raise MoeboxError(f"the field {mistake['loc'][0]!r:.80} is wrong", rule[:1].lower() + rule[1:])
