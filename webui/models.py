"""The library, and each model's own page.

A name may hold slashes, so it ends every path. What changes by itself is a partial, which its page includes and polls.
"""

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from appliance.errors import status_of
from engine.errors import MoeboxError
from webui.context import services

LOG_LINES = 1000

blueprint = Blueprint("models", __name__)


@blueprint.get("/models")
def library() -> str:
    return render_template("models/library.html", **_shelves())


@blueprint.get("/partials/shelves")
def shelves() -> str:
    return render_template("models/_shelves.html", **_shelves())


@blueprint.post("/models")
def pull() -> ResponseReturnValue:
    try:
        services().pull(request.form.get("ref", ""), request.form.get("name", "").strip() or None)
    except MoeboxError as error:
        return render_template("models/library.html", error=error, **_shelves()), status_of(error)
    return redirect(url_for(".library"), 303)


@blueprint.post("/cancel/<job_id>")
def cancel(job_id: str) -> ResponseReturnValue:
    services().cancel_job(job_id)
    return redirect(url_for(".library"), 303)


@blueprint.get("/models/<path:name>")
def model(name: str) -> str:
    return render_template("models/model.html", model=services().model(name), **_plan(name), **_log(name))


@blueprint.get("/partials/status/<path:name>")
def status(name: str) -> str:
    return render_template("models/_status.html", model=services().model(name))


@blueprint.get("/partials/plan/<path:name>")
def plan(name: str) -> str:
    return render_template("models/_plan.html", **_plan(name))


@blueprint.get("/partials/log/<path:name>")
def log(name: str) -> str:
    return render_template("models/_log.html", **_log(name))


@blueprint.post("/start/<path:name>")
def start(name: str) -> ResponseReturnValue:
    return redirect(url_for(".model", name=services().start(name).name), 303)


@blueprint.post("/stop/<path:name>")
def stop(name: str) -> ResponseReturnValue:
    return redirect(url_for(".model", name=services().stop(name).name), 303)


@blueprint.post("/remove/<path:name>")
def remove(name: str) -> ResponseReturnValue:
    services().remove(name)
    return redirect(url_for(".library"), 303)


def _shelves() -> dict[str, object]:
    # Jobs are read first, so that one which ends meanwhile is shown twice rather than not at all.
    latest = {job.model: job for job in services().jobs()}
    return {
        "jobs": [job for job in latest.values() if job.state in ("running", "failed")],
        "warnings": {name: job.warnings for name, job in latest.items() if job.state == "done"},
        "models": services().models(),
        "catalog": services().catalog(),
    }


def _plan(name: str) -> dict[str, object]:
    """A model whose file is gone has no plan, and still needs its page to be removed from."""
    try:
        plan = services().plan(name)
    except MoeboxError as error:
        return {"plan": None, "refusal": error}
    return {"plan": plan, "refusal": plan.refusal}


def _log(name: str) -> dict[str, object]:
    return {"log": list(enumerate(services().log(name).splitlines()))[-LOG_LINES:]}
