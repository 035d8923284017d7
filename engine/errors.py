"""The one kind of error that is shown to a user in place of a traceback."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

EXIT_REFUSED = 2  # the status of a command that ends in a MoeboxError

# Control characters, line separators, overrides of text direction, and a file name's undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class MoeboxError(Exception):
    """Something that the user can mend. `cause` says what happened, with the numbers, and `remedy` what to do next."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = escaped(cause)
        self.remedy = escaped(remedy)
        super().__init__(self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"


def unreadable(path: Path, error: OSError) -> MoeboxError:
    return MoeboxError(f"cannot read {path} ({error.strerror or error})", "check the path and its permissions")


def has_controls(text: str) -> bool:
    """Unlike `str.isprintable`, this lets wide spaces, joiners and characters newer than Python pass."""
    return bool(_UNSAFE.search(text))


def escaped(text: str) -> str:
    """Messages quote files and their names, which must not drive a terminal or forge a line of a log."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def suggestion(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    known = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:200].lower(), known, n=1)
    return f"did you mean {known[close[0]]}?" if close else otherwise or f"use one of {', '.join(known.values())}"


def as_remedy(message: str) -> str:
    """What pydantic says of a value, as a clause."""
    return re.sub(r"^(Input|String)", "it", message.removeprefix("Value error, "))


class GrammarError(MoeboxError):
    """The request's fault, though it may show only once the reply has reached some part of the grammar."""

    def __init__(self, problem: str, remedy: str = "correct or simplify it") -> None:
        super().__init__(f"the schema cannot be enforced ({problem:.300})", remedy)
