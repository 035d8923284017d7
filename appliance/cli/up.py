"""`moebox up`. The daemon is imported only when it runs, so that `--help` answers at once."""

from pathlib import Path
from typing import Annotated

import typer

from appliance.home import DEFAULT_HOST, DEFAULT_PORT, RuntimeChoice


def up(
    host: Annotated[
        str | None,
        typer.Option(help=f"The address to listen on: {DEFAULT_HOST} by default. 0.0.0.0 opens it to the network."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"The port to listen on: {DEFAULT_PORT} by default. 0 takes a free one."),
    ] = None,
    runtime: Annotated[
        RuntimeChoice | None,
        typer.Option(help="What starts workers. auto, the default, takes Docker if it has a Moebox image."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="A file of settings, keys and models. Flags come first."),
    ] = None,
) -> None:
    from appliance.cli.daemon import run_daemon

    run_daemon(host, port, runtime, config)
