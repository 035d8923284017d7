"""`moebox apply` and `moebox export`."""

import io
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from appliance.cli.client import POLL_SECONDS, Client, NoDaemon, model_route, wait
from appliance.cli.options import AsJson
from appliance.cli.output import warn
from appliance.config.declaration import ADMIN, Declaration, DeclaredModel
from appliance.library.refs import parse_ref
from engine.errors import MoeboxError

ROUTE = "/api/v1/config"


def apply(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="A config file.", readable=False)] = None,
    check: Annotated[bool, typer.Option("--check", help="Say what would change, and change nothing.")] = False,
    release: Annotated[
        bool, typer.Option("--release", help="With no file: keep all as it is, and free what the last one owned.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make the running daemon as a config file says, and wait until its models are pulled and ready."""
    from appliance.config.file import read_config

    if release == bool(file) or (release and check):
        raise MoeboxError("`moebox apply` takes a file, or else --release alone", "see `moebox apply --help`")
    if not file:
        Client.from_environment().request("DELETE", ROUTE)
        print("No config file owns anything now.")
        return
    declaration = read_config(file)
    try:
        client = Client.from_environment()
        body = declaration.model_dump(mode="json")
        outcome = client.request("POST", f"{ROUTE}/check", body) if check else client.request("PUT", ROUTE, body)
    except NoDaemon:
        if not check:
            raise
        _check_files(declaration)
        print(json.dumps({"changes": None, "warnings": []}) if as_json else f"{declaration.file} has no mistake.")
        print("No daemon is running, so it was not compared with one.", file=sys.stderr)
        return
    warn(*outcome["warnings"])
    lines = [f"{'would ' if check else ''}{change}" for change in outcome["changes"]] or ["Nothing to change."]
    print(json.dumps(outcome, indent=2) if as_json else "\n".join(lines), flush=True)
    if not check:
        key = next((key.key for key in declaration.keys if key.name == ADMIN), None)
        _wait_for_models(replace(client, key=key or client.key), declaration)


def export() -> None:
    """Print a config file that describes the running appliance. It holds no secret."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as the file will be read, whatever the locale
    print(Client.from_environment().request("GET", f"{ROUTE}/export")["yaml"], end="")


def _check_files(declaration: Declaration) -> None:
    from appliance.library.fetch import read_local

    for model in declaration.models:
        if (ref := parse_ref(model.source)).is_local:
            with declaration.at("model", model.name, "source"):
                read_local(model.name, ref)


def _wait_for_models(client: Client, declaration: Declaration) -> None:
    """One that fails does not hide how the others went."""
    failures: list[MoeboxError] = []
    for model in declaration.models:
        try:
            with declaration.at("model", model.name):
                _wait_for(client, model)
        except MoeboxError as error:
            failures.append(error)
    warn(*map(str, failures[1:]))
    if failures:
        raise MoeboxError(failures[0].cause, f"{failures[0].remedy}. The rest of the file is applied")


def _wait_for(client: Client, model: DeclaredModel) -> None:
    while model.name in client.request("GET", ROUTE)["awaited"]:
        jobs = [job for job in client.request("GET", "/api/v1/jobs") if job["model"] == model.name]
        if jobs and wait(client, f"/api/v1/jobs/{jobs[-1]['id']}", ("running",))["state"] == "paused":
            raise MoeboxError(f"the pull of {model.name} was paused", f"`moebox resume {model.name}` goes on")
        time.sleep(POLL_SECONDS)
    if model.start:
        view = wait(client, model_route(model.name), ("loading", "stopping"))
        if not view["should_run"]:
            raise MoeboxError(f"{model.name} was stopped before it was ready", "apply the file again")
        if view["state"] == "ready":
            warn(*(view["plan"] or {}).get("warnings", ()), *view["degraded"])
            print(f"{model.name} is ready at {client.base_url}/v1.", file=sys.stderr)
        else:
            print(f"{model.name} is unloaded: {view['note']}", file=sys.stderr)
