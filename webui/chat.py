"""A chat with a model. The browser streams from the inference API, and is the only one to keep the conversation."""

from flask import Blueprint, redirect, render_template, url_for
from flask.typing import ResponseReturnValue

from webui.context import services

blueprint = Blueprint("chat", __name__)


@blueprint.get("/chat")
def choose() -> ResponseReturnValue:
    models = sorted(services().models(), key=lambda model: model.state not in ("ready", "loading"))
    return redirect(url_for(".room", name=models[0].name)) if models else render_template("chat/empty.html")


@blueprint.get("/chat/<path:name>")
def room(name: str) -> str:
    return render_template("chat/room.html", model=services().model(name), models=services().models())


@blueprint.post("/chat/<path:name>")
def start(name: str) -> ResponseReturnValue:
    return redirect(url_for(".room", name=services().start(name).name), 303)


@blueprint.get("/partials/chat/<path:name>")
def status(name: str) -> str:
    return render_template("chat/_status.html", model=services().model(name))
