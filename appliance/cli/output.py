"""What commands print: tables, warnings, and progress as a bar on a terminal or a line a tenth elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len

from engine.errors import escaped
from engine.units import format_bytes

Show = Callable[[str, int, int], None]  # stage, bytes done, and bytes in all or 0


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]  # a Chinese character takes two
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {escaped(warning)}", file=sys.stderr)


@contextlib.contextmanager
def show_progress() -> Iterator[Show]:
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

    columns = (DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
    stage_and_bar = (TextColumn("{task.description}"), BarColumn())
    with Progress(*stage_and_bar, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)

        def show(stage: str, done: int, total: int) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, completed=done)  # speeds of different stages do not mix
            bar.update(task, description=stage, completed=done, total=total or None)

        yield show


def _lines() -> Show:
    shown: set[tuple[str, int | None]] = set()

    def show(stage: str, done: int, total: int) -> None:
        step = (stage, 10 * done // total if total else None)
        if step not in shown:
            shown.add(step)
            print(f"{stage}: {100 * done // total}% of {format_bytes(total)}" if total else stage, file=sys.stderr)

    return show
