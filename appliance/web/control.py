"""The control API. Its OpenAPI document is generated from the models and docstrings here."""

from collections.abc import Iterator
from typing import Any, NoReturn

from flask import Response, request
from flask_openapi.blueprint import APIBlueprint
from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError
from werkzeug.routing import BaseConverter

from appliance.services import Services
from appliance.views import CatalogEntry, JobView, MachineView, ModelView
from appliance.web.problems import PROBLEM_TYPE
from appliance.web.streams import UNBUFFERED, client_socket, has_left
from engine.errors import MoeboxError
from engine.planner.plan import Plan
from engine.settings import Settings, parse_settings

PREFIX = "/api/v1"
SECURITY_SCHEMES: dict[str, Any] = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
PROBLEM = {"description": "A refusal", "content": {PROBLEM_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}}
TEXT = {"content": {"text/plain": {"schema": {"type": "string"}}}}


class NameConverter(BaseConverter):
    """A name or a REF, slashes and all. No method has both `/models/NAME` and `/models/NAME/action`."""

    regex = ".+?"
    part_isolating = False


class ModelPath(BaseModel):
    name: str = Field(description="A model's name, or the REF that it was pulled from.")


class JobPath(BaseModel):
    id: str


class LogQuery(BaseModel):
    follow: bool = Field(default=False, description="Keep sending lines as they are written.")


class PullRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str = Field(description="owner/repo[:QUANT], a Hugging Face page, or a full path on the daemon's machine.")
    name: str | None = Field(default=None, description="By default, the last part of the source.")


class Catalog(RootModel[list[CatalogEntry]]): ...


class Models(RootModel[list[ModelView]]): ...


class Jobs(RootModel[list[JobView]]): ...


def control_api(services: Services) -> APIBlueprint:
    api = APIBlueprint(
        "control",
        __name__,
        url_prefix=PREFIX,
        abp_security=[{scheme: []} for scheme in SECURITY_SCHEMES],
        abp_responses={"400": PROBLEM, "default": PROBLEM},
        operation_id_callback=lambda *, name, **_: name,
    )

    @api.get("/machine", responses={200: MachineView})
    def get_machine() -> Response:
        """The hardware that was found, and the profile chosen for it."""
        return _json(services.machine())

    @api.get("/catalog", responses={200: Catalog})
    def list_catalog() -> Response:
        """The models that Moebox offers to pull."""
        return _json(Catalog(services.catalog()))

    @api.get("/models", responses={200: Models})
    def list_models() -> Response:
        """The library."""
        return _json(Models(services.models()))

    @api.post("/models", responses={202: JobView})
    def pull_model(body: PullRequest) -> Response:
        """Starts a pull. The model is listed once the job is done."""
        return _json(services.pull(body.source, body.name), 202)

    @api.get("/models/<name:name>", responses={200: ModelView})
    def get_model(path: ModelPath) -> Response:
        """One model, and the state of its worker."""
        return _json(services.model(path.name))

    @api.delete("/models/<name:name>", responses={204: None})
    def remove_model(path: ModelPath) -> Response:
        """Stops a model and deletes the files that Moebox made for it, or discards its unfinished pull."""
        services.remove(path.name)
        return Response(status=204)

    @api.put("/models/<name:name>/settings", responses={200: ModelView})
    def set_settings(path: ModelPath, body: Settings) -> Response:
        """Replaces the settings, unless the model would not fit with them. A running model restarts."""
        return _json(services.set_settings(path.name, body))

    @api.post("/models/<name:name>/start", responses={202: ModelView})
    def start_model(path: ModelPath) -> Response:
        """Starts a model, unless it does not fit. Its state goes from loading to ready or failed."""
        return _json(services.start(path.name), 202)

    @api.post("/models/<name:name>/stop", responses={202: ModelView})
    def stop_model(path: ModelPath) -> Response:
        """Stops a model. Its state goes from stopping to stopped."""
        return _json(services.stop(path.name), 202)

    @api.get("/plans/<name:name>", responses={200: Plan})
    def get_plan(path: ModelPath) -> Response:
        """The plan that a model runs with, or else the one that it would get now."""
        return _json(services.plan(path.name))

    @api.get("/logs/<name:name>", responses={200: TEXT})
    def get_log(path: ModelPath, query: LogQuery) -> Response:
        """A model's log."""
        if not query.follow:
            return Response(services.log(path.name), mimetype="text/plain")
        lines, client = services.follow_log(path.name), client_socket()

        def while_watched() -> Iterator[str]:
            for text in lines:
                if client and has_left(client):
                    return
                yield text

        return Response(while_watched(), mimetype="text/plain", headers=UNBUFFERED)

    @api.get("/jobs", responses={200: Jobs})
    def list_jobs() -> Response:
        """Running jobs and the latest finished ones, oldest first."""
        return _json(Jobs(services.jobs()))

    @api.get("/jobs/<id>", responses={200: JobView})
    def get_job(path: JobPath) -> Response:
        """One job, with its stage and progress."""
        return _json(services.job(path.id))

    @api.post("/jobs/<id>/cancel", responses={200: JobView})
    def cancel_job(path: JobPath) -> Response:
        """Cancels a running job, or forgets a failed one, and deletes what it has downloaded."""
        return _json(services.cancel_job(path.id))

    return api


def refuse_invalid(error: ValidationError) -> NoReturn:
    mistake = error.errors()[0]
    if not mistake["loc"]:
        raise MoeboxError("the body is not a JSON object", "send one, with `Content-Type: application/json`")
    if error.title == Settings.__name__ and isinstance(request.json, dict):
        parse_settings(request.json)  # explains in the words that the flags use
    raise MoeboxError(f"the field {mistake['loc'][0]!r:.80} is wrong", mistake["msg"].lower())


def _json(view: BaseModel, status: int = 200) -> Response:
    return Response(view.model_dump_json(), status, mimetype="application/json")
