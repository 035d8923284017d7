"""Finds the special tokens in a text."""

import itertools
import os
import re
from collections.abc import Iterable

_MAX_DEPTH = 16


def literal_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts that starts at a place, as its one group."""
    ordered = sorted(set(texts) - {""})
    return re.compile(f"({_tree(ordered, _MAX_DEPTH) if ordered else '(?!)'})")


def beginning_pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches an end of the subject that more characters could make one of the texts."""
    return re.compile(rf"{literal_pattern(text[:end] for text in texts for end in range(len(text))).pattern}\Z")


def _tree(texts: list[str], depth: int) -> str:
    """Common beginnings are matched once: a flat list would try a thousand reserved tokens at every "<"."""
    if depth == 0 or len(texts) == 1:
        return f"(?:{'|'.join(map(re.escape, reversed(texts)))})"
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    rests = itertools.groupby((text[len(shared) :] for text in texts), key=lambda rest: rest[:1])
    branches = [_tree(list(group), depth - 1) for _, group in rests]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
