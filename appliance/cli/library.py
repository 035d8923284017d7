"""The commands that ask the daemon to manage its models."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from appliance.cli.client import Client, model_route
from appliance.cli.options import with_settings
from appliance.cli.progress import show_progress, warn
from appliance.library.refs import absolute_ref
from engine.errors import MoeboxError
from engine.settings import Settings
from engine.units import format_bytes

POLL_SECONDS = 0.1

Name = Annotated[str, typer.Argument(help="A name that `moebox ls` lists, or the REF that the model was pulled from.")]


def pull(
    ref: Annotated[str, typer.Argument(help="owner/repo[:QUANT], a Hugging Face page, a .gguf file or a checkpoint.")],
    name: Annotated[str | None, typer.Option(help="Its name in the library. By default, the last part of REF.")] = None,
) -> None:
    client = Client.from_environment()
    job = client.request("POST", "/api/v1/models", {"source": absolute_ref(ref), "name": name})
    name = job["model"]
    try:
        job = _wait(client, f"/api/v1/jobs/{job['id']}", ("running",))
    except KeyboardInterrupt:
        print(f"The daemon goes on pulling. `moebox rm {name}` cancels it.", file=sys.stderr)
        raise
    if job["state"] != "done":
        raise MoeboxError(f"the pull of {name} was cancelled", "pull it again")
    warn(*job["warnings"])
    model = client.request("GET", model_route(job["model"]))
    print(f"{name} is in the library ({model['source']}, {format_bytes(model['size_bytes'])}).")


def ls(as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False) -> None:
    models = Client.from_environment().request("GET", "/api/v1/models")
    if as_json:
        print(json.dumps(models, indent=2))
        return
    rows = [("NAME", "STATE", "SIZE", "SOURCE")]
    rows += [(each["name"], each["state"], format_bytes(each["size_bytes"]), each["source"]) for each in models]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for model in models:
        if failure := model["failure"]:
            print(f"{model['name']} failed: {failure['cause']}: {failure['remedy']}", file=sys.stderr)


@with_settings
def start(
    name: Name,
    settings: Settings,
    reset: Annotated[bool, typer.Option("--reset", help="Forget the settings that were given before.")] = False,
) -> None:
    """Start a model, and wait until it is ready. Settings are remembered, and a change restarts the model."""
    client = Client.from_environment()
    route = _route(name)
    given = settings.model_dump(exclude_none=True)
    if given or reset:
        kept = {} if reset else client.request("GET", route)["settings"]
        client.request("PUT", f"{route}/settings", kept | given)
    client.request("POST", f"{route}/start")
    model = _wait(client, route, ("loading", "stopping"))
    if model["state"] != "ready":
        raise MoeboxError(f"{model['name']} was stopped before it was ready", "start it again")
    warn(*model["plan"]["warnings"], *model["degraded"])
    print(f"{model['name']} is ready at {client.base_url}/v1.")


def stop(name: Name) -> None:
    client = Client.from_environment()
    client.request("POST", f"{_route(name)}/stop")
    model = _wait(client, _route(name), ("stopping",))
    print(f"{model['name']} is {model['state']}.")


def rm(name: Name) -> None:
    Client.from_environment().request("DELETE", _route(name))
    print(f"{name} is removed.")


def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing lines as they are written.")] = False,
) -> None:
    with Client.from_environment().stream("GET", f"{_route(name, 'logs')}?follow={follow}") as response:
        for text in response.iter_text():
            print(text, end="", flush=True)


def _route(name: str, collection: str = "models") -> str:
    # A bare word is a name, even where the working folder has something that is called the same.
    is_path = name.startswith(("./", "../", "~/")) or (name.endswith(".gguf") and Path(name).exists())
    return model_route(absolute_ref(name) if is_path else name, collection)


def _wait(client: Client, route: str, busy: tuple[str, ...]) -> Any:
    """Shows the progress of a job or a model until it leaves these states. Its failure is raised."""
    with show_progress() as show:
        while (item := client.request("GET", route))["state"] in busy:
            progress = item["progress"] or {}
            show(item.get("stage", item["state"]), progress.get("done_bytes", 0), progress.get("total_bytes", 0))
            time.sleep(POLL_SECONDS)
    if item["failure"]:
        raise MoeboxError(**item["failure"])
    return item
