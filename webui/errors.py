"""A refusal, as a browser should see it."""

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from appliance.errors import NotFound, Unauthorized, status_of
from engine.errors import MoeboxError


def error_page(error: MoeboxError) -> ResponseReturnValue:
    if isinstance(error, Unauthorized) and "text/html" in request.headers.get("Accept", ""):
        return redirect(url_for("console.login.form"), 303)  # a form that was sent after its session had ended
    if isinstance(error, NotFound) and "HX-Request" in request.headers:
        return "", 404, {"HX-Redirect": url_for("console.models.library")}  # the page's model has been removed
    return render_template("error.html", error=error), status_of(error)


def sentence(clause: str) -> str:
    """A cause or a remedy, to stand by itself. A first word that may be a name or a path keeps its case."""
    first, space, rest = clause.partition(" ")
    text = (first.capitalize() if first.isalpha() and first.islower() else first) + space + rest
    return text if text.endswith((".", "?", "!")) else f"{text}."
