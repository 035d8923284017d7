"""The console. Its pages call the appliance's services, and nothing beneath them."""

from flask import Blueprint, Flask
from werkzeug.exceptions import HTTPException

from appliance.access import logged_in, register_login
from appliance.services import Services
from engine.errors import MoeboxError
from engine.units import MIB, format_bytes, format_rate
from webui import chat, login, machine, models
from webui.context import attach_services
from webui.errors import error_page, http_error_page, sentence


def register(app: Flask, services: Services) -> None:
    console = Blueprint(
        "console", __name__, template_folder="templates", static_folder="static", static_url_path="/assets"
    )
    for pages in (login, machine, models, chat):
        console.register_blueprint(pages.blueprint)
    console.register_error_handler(MoeboxError, error_page)
    app.register_blueprint(console)
    app.register_error_handler(HTTPException, http_error_page)  # an unknown address belongs to no blueprint

    app.jinja_env.filters.update(
        bytes=format_bytes, mib=lambda mib: format_bytes(mib * MIB), sentence=sentence, rate=format_rate
    )
    app.add_template_global(logged_in)
    attach_services(app, services)
    register_login(app, page="console.login.form", assets="console.static")
