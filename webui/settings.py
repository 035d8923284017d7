"""The Settings page: keys, the daemon's own settings, and how the console looks in this browser."""

from flask import Blueprint, Response, render_template, request, url_for
from flask.typing import ResponseReturnValue

from appliance.access.guard import log_in
from appliance.services.keys import NamedScope
from appliance.settings.daemon import DaemonSettings
from webui.context import services
from webui.forms import edited
from webui.replies import attachment, stay_on

blueprint = Blueprint("settings", __name__)


def theme() -> str:
    chosen = request.cookies.get("moebox_theme", "")
    return chosen if chosen in ("light", "dark") else "system"


@blueprint.get("/settings")
def page() -> str:
    return render_template("settings/page.html", keys=services().keys.all(), **_daemon())


@blueprint.post("/settings")
def save() -> str:
    services().settings.change(
        {name: text for name, text in edited(request.form).items() if name in DaemonSettings.model_fields}
    )
    return render_template("settings/_daemon.html", saved=True, **_daemon())


@blueprint.get("/settings/export")
def export() -> Response:
    return attachment("moebox.yaml", services().config.export())


@blueprint.get("/partials/keys")
def keys() -> str:
    return render_template("settings/_keys.html", keys=services().keys.all())


@blueprint.post("/keys")
def create_key() -> ResponseReturnValue:
    scope: NamedScope = "metrics" if request.form.get("scope") == "metrics" else "inference"
    new = services().keys.create(request.form.get("name", "").strip(), scope)
    return render_template("settings/_new_key.html", new=new), {"HX-Trigger": "changed"}


@blueprint.post("/keys/revoke")
def revoke_key() -> ResponseReturnValue:
    services().keys.revoke(request.form.get("name", ""))
    return stay_on(url_for(".page"))


@blueprint.post("/keys/reset")
def reset_admin_key() -> ResponseReturnValue:
    """This ends every session, so all of the page is replaced: its forms hold the old session's token."""
    new = services().keys.reset_admin()
    log_in(new.key)
    return render_template("settings/admin_key.html", new=new), {"HX-Retarget": "body", "HX-Reswap": "innerMorph"}


def _daemon() -> dict[str, object]:
    return {"daemon": services().settings.view(), "declared": DaemonSettings.model_fields}
