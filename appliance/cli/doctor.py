"""`moebox doctor`."""

import re
from typing import Annotated

import typer

from appliance.cli.options import AsJson
from engine.errors import MoeboxError


def doctor(
    card: Annotated[
        str | None,
        typer.Option(
            metavar="CAPABILITY",
            help="Only compile the GPU kernels for a card of this compute capability, such as 8.9. It needs no GPU.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the CPU kernels, each GPU and Docker, and print a report for a bug tracker. Exits 1 if one fails."""
    if card is not None and not re.fullmatch(r"[1-9]?\d\.\d", card, re.ASCII):
        raise MoeboxError(
            f"--card {card!r:.40} is not a compute capability",
            "write it like 8.9, as `nvidia-smi --query-gpu=compute_cap --format=csv` prints it",
        )
    from appliance.cli.diagnosis import diagnose

    raise typer.Exit(0 if diagnose(as_json, card) else 1)
