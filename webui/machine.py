"""The first page: the hardware that was found, its profile, and the next step towards a chat."""

from flask import Blueprint, render_template

from webui.context import services

blueprint = Blueprint("machine", __name__)


@blueprint.get("/")
def overview() -> str:
    found = services().machine()
    return render_template(
        "machine.html",
        machine=found.machine,
        profile=found.profile,
        first_offer=None if services().models() else services().catalog()[0],
    )
