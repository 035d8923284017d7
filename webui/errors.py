"""A refusal, as a browser should see it."""

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from appliance.access import wants_page
from appliance.errors import NotFound, Unauthorized, status_of
from appliance.web.problems import answer_http_error
from engine.errors import MoeboxError


def error_page(error: MoeboxError) -> ResponseReturnValue:
    if isinstance(error, Unauthorized) and wants_page():
        return redirect(url_for("console.login.form"), 303)  # a form that was sent after its session had ended
    if isinstance(error, NotFound) and "HX-Request" in request.headers:
        # The page's model has been removed, which is news and not an error for the browser to log.
        return "", 204, {"HX-Redirect": url_for("console.models.library")}
    return render_template("error.html", error=error), status_of(error)


def http_error_page(error: HTTPException) -> ResponseReturnValue:
    answer = answer_http_error(error)
    if not wants_page():
        return answer
    no_page = MoeboxError(f"there is no page at {request.path:.200}", "check the address")
    problem = no_page if answer.status_code in (404, 405) else answer.json
    return render_template("error.html", error=problem), 404 if problem is no_page else answer.status_code


def sentence(clause: str) -> str:
    """A cause or a remedy, to stand by itself. A first word that may be a name or a path keeps its case."""
    first, space, rest = clause.partition(" ")
    text = (first.capitalize() if first.isalpha() and first.islower() else first) + space + rest
    return text if text.endswith((".", "?", "!")) else f"{text}."
