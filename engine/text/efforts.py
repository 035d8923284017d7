"""How hard a model is asked to reason. Each chat template has its own few names for that."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SCALE: tuple[Effort, ...] = get_args(Effort)
_COMMON = "low", "medium", "high"


def efforts_in(source: str) -> list[Effort]:
    """Those that a template may take: the common ones, which it may just print, and any that it names."""
    return [effort for effort in _SCALE if effort in _COMMON or re.search(rf"""["']{effort}["']""", source)]


def nearest(effort: Effort, known: Sequence[Effort]) -> Effort | None:
    """Of two that are as near, the higher. Asking for some reasoning never turns it off."""
    place = _SCALE.index(effort)
    others = (each for each in reversed(known) if each != "none" or effort == "none")
    return min(others, key=lambda each: abs(_SCALE.index(each) - place), default=None)
