"""Follows a job or a model in the daemon until it is done."""

import time
from typing import Any

from appliance.cli.client import Client
from appliance.cli.progress import show_progress, warn
from engine.errors import MoeboxError

POLL_SECONDS = 0.1


def wait(client: Client, route: str, busy: tuple[str, ...]) -> Any:
    """Shows the progress of a job or a model until it leaves these states. Its failure is raised."""
    with show_progress() as show:
        while (item := client.request("GET", route))["state"] in busy:
            progress = item["progress"] or {}
            show(item.get("stage", item["state"]), progress.get("done_bytes", 0), progress.get("total_bytes", 0))
            time.sleep(POLL_SECONDS)
    if item["failure"]:
        raise MoeboxError(**item["failure"])
    return item


def wait_until_ready(client: Client, route: str) -> None:
    model = wait(client, route, ("loading", "stopping"))
    if model["state"] != "ready":
        raise MoeboxError(f"{model['name']} was stopped before it was ready", "start it again")
    warn(*(model["plan"] or {}).get("warnings", ()), *model["degraded"])  # an outdated worker's may be unreadable
    print(f"{model['name']} is ready at {client.base_url}/v1.")
