"""The settings that are given as a file, and whose value is its text."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path

from engine.errors import MoeboxError
from engine.settings import flag_name
from engine.units import MIB, format_bytes

MAX_TEXT_BYTES = 16 * MIB


def read_text(path: Path, flag: str) -> str:
    """The text of the file that a flag names."""
    remedy = f"give {flag} a text file, saved as UTF-8"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise MoeboxError(f"{path} is larger than {format_bytes(MAX_TEXT_BYTES)}", f"give {flag} a smaller file")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise MoeboxError(f"cannot read {path} ({error.strerror})", remedy) from error
    except UnicodeDecodeError as error:
        raise MoeboxError(f"{path} is not UTF-8 text", remedy) from error


def _read_rules(path: Path) -> str:
    """Checked here too, where a mistake can be given with the file's name."""
    from engine.planner.rule_file import parse_rules  # few commands are given rules, and all must start at once
    from engine.yaml_file import read_yaml_text

    text = read_yaml_text(path)
    parse_rules(text, str(path))
    return text


FROM_FILE: dict[str, Callable[[Path], str]] = {
    "chat_template": functools.partial(read_text, flag=flag_name("chat_template")),
    "rules": _read_rules,
}
