"""Tells what was typed in a form from what it was drawn with, so that a tab left open undoes no later change.

Beside each field, the `drawn` macro puts a mark of the text that the field had.
"""

import hashlib
import re
from collections.abc import Mapping


def mark(text: str) -> str:
    return hashlib.sha256(plain_lines(text).encode(errors="replace")).hexdigest()[:16]


def edited(form: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in form.items() if form.get(f"drawn_{name}") != mark(text)}


def is_outdated(form: Mapping[str, str], texts: Mapping[str, str]) -> bool:
    """Whether the form would be drawn otherwise now, with these texts."""
    return any(form.get(f"drawn_{name}") not in (None, mark(text)) for name, text in texts.items())


def plain_lines(text: str) -> str:
    """A browser changes a text area's line ends."""
    return re.sub(r"\r\n?", "\n", text)
