"""Finding a model on a hub, and choosing which of its quants to download. One box takes words, an address or a path."""

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from appliance.library.refs import MIN_TPS, HubName, is_ref, trimmed
from engine.errors import MoeboxError
from webui.context import services

SPEEDS = sorted({1.0, 5.0, MIN_TPS, 20.0, 40.0})

blueprint = Blueprint("picker", __name__)


@blueprint.get("/find")
def page() -> ResponseReturnValue:
    if _query().startswith(("/", "~")):
        return redirect(url_for("console.library.page", add=1, path=_query()))
    if is_ref(_query()):
        return render_template("library/repo.html", speeds=SPEEDS, **_repo(refresh="refresh" in request.args))
    return render_template("library/search.html", query=_query())


@blueprint.get("/partials/hits")
def hits() -> str:
    hub: HubName = "modelscope" if request.args.get("hub") == "modelscope" else "huggingface"
    try:
        return render_template("library/_hits.html", hits=services().library.search(_query(), hub))
    except MoeboxError as error:
        return render_template("library/_hits.html", failure=error)


@blueprint.get("/partials/quants")
def quants() -> str:
    return render_template("library/_quants.html", **_repo())


def _query() -> str:
    return trimmed(request.args.get("q", ""))


def _repo(*, refresh: bool = False) -> dict[str, object]:
    min_tps = request.args.get("min_tps", MIN_TPS, type=float)
    try:
        repo = services().library.quants(_query(), min_tps if min_tps in SPEEDS else MIN_TPS, refresh)
    except MoeboxError as error:
        return {"query": _query(), "repo": None, "failure": error}
    return {"query": _query(), "repo": repo, "failure": repo.failure}
