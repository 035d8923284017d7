"""`moebox convert`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

import engine.convert
from engine.convert import OutputType
from engine.units import format_bytes


def convert(
    source: Annotated[Path, typer.Argument(help="The checkpoint's folder, which holds config.json.")],
    out: Annotated[Path, typer.Argument(help="The GGUF file to write. It must not exist.")],
    kind: Annotated[OutputType, typer.Option("--type", case_sensitive=False, help="The type of the weights.")],
) -> None:
    """Convert a safetensors checkpoint to GGUF."""
    columns = ("Converting", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=None)
        notes = engine.convert.convert(
            source, out, kind, lambda done, total: bar.update(task, completed=done, total=total)
        )
    for note in notes:
        print(f"moebox: {note}", file=sys.stderr)
    print(f"Wrote {out} ({format_bytes(out.stat().st_size)})")
