"""Keeps one measurement from disturbing the next.

A virtual machine may hand freed memory back to its host, two seconds after a process has ended. The host takes a core
to do that, which cost whatever ran next a tenth of its speed.
"""

import time
from pathlib import Path

HANDED_BACK_SECONDS = 2.0  # Linux's delay in reporting free pages
LOOK_SECONDS = 0.5
MAX_LOOKS = 40  # a host that is busy with others never stops


def settle() -> None:
    """Returns once the host has stopped taking time from the cores."""
    time.sleep(HANDED_BACK_SECONDS)
    for _ in range(MAX_LOOKS):
        before = _stolen_ticks()
        time.sleep(LOOK_SECONDS)
        if _stolen_ticks() - before <= 1:
            return


def _stolen_ticks() -> int:
    return int(Path("/proc/stat").read_text().split()[8])
