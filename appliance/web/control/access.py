"""The routes of the keys, and of the daemon's own settings."""

from flask import Response
from flask_openapi.blueprint import APIBlueprint
from pydantic import BaseModel, ConfigDict, RootModel

from appliance.services import Services
from appliance.services.keys import KeyView, NamedScope, NewKey
from appliance.services.settings import SettingsView
from appliance.settings.daemon import DaemonSettings
from appliance.web.control.conventions import answer, subject


class KeyPath(BaseModel):
    name: str


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    scope: NamedScope = "inference"


class Keys(RootModel[list[KeyView]]): ...


def routes(services: Services) -> APIBlueprint:
    api = subject("access")

    @api.get("/keys", responses={200: Keys})
    def list_keys() -> Response:
        """Each key's name, scope and use. The keys themselves are not kept."""
        return answer(services.keys.all())

    @api.post("/keys", responses={201: NewKey})
    def create_key(body: KeyRequest) -> Response:
        """Makes a key, and shows it this once."""
        return answer(services.keys.create(body.name, body.scope), 201)

    @api.delete("/keys/<name>", responses={204: None})
    def revoke_key(path: KeyPath) -> Response:
        """Revokes a key at once."""
        services.keys.revoke(path.name)
        return Response(status=204)

    @api.post("/keys/admin/reset", responses={200: NewKey})
    def reset_admin_key() -> Response:
        """Replaces the admin key, which also ends every console session."""
        return answer(services.keys.reset_admin())

    @api.get("/settings", responses={200: SettingsView})
    def get_daemon_settings() -> Response:
        """The daemon's own settings, with each secret masked."""
        return answer(services.settings.view())

    @api.patch("/settings", responses={200: SettingsView})
    def change_daemon_settings(body: DaemonSettings) -> Response:
        """Changes the settings that are given. Null or an empty value clears one."""
        return answer(services.settings.change(body.model_dump(exclude_unset=True)))

    return api
