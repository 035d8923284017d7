"""Reading the console's pages and sending their forms, through Flask's test client."""

import html
import re
from urllib.parse import urljoin

from tests.support.daemon import wait_for

MARKUP = "<img src=x onerror=alert(1)>"
NAME = "team/tiny:f32"
MODEL = f"/models/{NAME}"
INPUT = r'name="(\w+)"[^<>]* value="([^"]*)"'
HTMX = {"HX-Request": "true"}


def finish(services, job):
    wait_for(lambda: services.jobs.get(job.id).state != "running")
    return services.jobs.get(job.id)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub("</?code>", "", response.text))).split())


def press(client, page, label, headers=None, **typed):
    """Sends the first form on a page whose button starts with `label`."""
    action, fields = open_form(client, page, label)
    return post(client, action, fields | typed, headers)


def open_form(client, page, label):
    """Where it posts, and the values of its inputs."""
    forms = re.findall(r'<form[^>]* action="([^"]*)"(.*?)</form>', client.get(page).text, re.DOTALL)
    action, form = next(each for each in forms if re.search(f"<button[^>]*>(<svg.*</svg>)?{label}", each[1]))
    fields = {name: html.unescape(value) for name, value in re.findall(INPUT, form)}
    return urljoin(page, html.unescape(action)), fields


def post(client, address, fields, headers=None):
    with client.session_transaction() as session:
        token = session["csrf_token"]
    response = client.post(address, data={"csrf_token": token} | fields, headers=headers)
    return client.get(urljoin(address, response.location)) if response.location else response
