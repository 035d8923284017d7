"""The routes of the config file."""

from flask import Response
from flask_openapi.blueprint import APIBlueprint
from pydantic import BaseModel

from appliance.config.declaration import Applied, Declaration
from appliance.services import Services
from appliance.services.config import Outcome
from appliance.web.control.conventions import answer, subject


class Exported(BaseModel):
    yaml: str


def routes(services: Services) -> APIBlueprint:
    api = subject("config")

    @api.get("/config", responses={200: Applied})
    def get_config() -> Response:
        """What the config file that was applied last owns, with no secret and no value of the daemon's settings."""
        return answer(services.config.applied())

    @api.put("/config", responses={200: Outcome})
    def apply_config(body: Declaration) -> Response:
        """Makes the appliance as declared, or changes nothing. Pulls and loads go on afterwards."""
        return answer(services.config.apply(body))

    @api.post("/config/check", responses={200: Outcome})
    def check_config(body: Declaration) -> Response:
        """Says what applying this would change, or why it would be refused."""
        return answer(services.config.check(body))

    @api.delete("/config", responses={204: None})
    def release_config() -> Response:
        """Keeps everything as it is, and lets what the file owned be changed again."""
        services.config.release()
        return Response(status=204)

    @api.get("/config/export", responses={200: Exported})
    def export_config() -> Response:
        """A config file that describes this appliance, with no secret in it."""
        return answer(Exported(yaml=services.config.export()))

    return api
