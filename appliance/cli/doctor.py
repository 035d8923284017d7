"""`moebox doctor`."""

import typer

from appliance.cli.options import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Check the CPU kernels, each GPU and Docker, and print a report for a bug tracker. Exits 1 if one fails."""
    from appliance.cli.diagnosis import diagnose

    raise typer.Exit(0 if diagnose(as_json) else 1)
