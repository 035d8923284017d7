"""Logging in with the admin key, and out."""

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from appliance.access.guard import log_in, log_out
from appliance.access.sessions import logged_in
from appliance.errors import status_of
from appliance.web.proxies import own_page
from engine.errors import MoeboxError

blueprint = Blueprint("login", __name__)


@blueprint.route("/login", methods=["GET", "POST"])
def form() -> ResponseReturnValue:
    if request.method == "POST":
        try:
            log_in(request.form.get("key", ""))
        except MoeboxError as error:
            return render_template("login.html", error=error), status_of(error)
    if not logged_in():
        return render_template("login.html")
    return redirect(own_page(request.args.get("next", "")) or url_for("console.machine.overview"), 303)


@blueprint.post("/logout")
def leave() -> ResponseReturnValue:
    log_out()
    return redirect(url_for(".form"), 303)
