"""How a page reaches the services of the app that it is part of."""

from flask import Flask, current_app

from appliance.services import Services


def attach_services(app: Flask, services: Services) -> None:
    app.extensions[__name__] = services


def services() -> Services:
    attached: Services = current_app.extensions[__name__]
    return attached
