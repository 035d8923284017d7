"""The text and JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from engine.errors import MoeboxError, unreadable
from engine.units import MIB, format_bytes

DOWNLOAD_AGAIN = "download the checkpoint again"
MAX_DOCUMENT_BYTES = 256 * MIB  # the largest published tokenizer.json is about 35 MiB


class Document(BaseModel):
    """The part of a JSON file that a conversion needs."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


D = TypeVar("D", bound=Document)


def damaged(name: object, problem: object) -> MoeboxError:
    return MoeboxError(f"{name} is damaged ({problem})", DOWNLOAD_AGAIN)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise damaged(path, f"it is longer than the limit of {format_bytes(MAX_DOCUMENT_BYTES)}")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error
    refuse_lfs_pointer(path, text)
    return text


def refuse_lfs_pointer(path: Path, start: str) -> None:
    if start.startswith("version https://git-lfs"):
        raise MoeboxError(f"{path} is a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def read_optional(kind: type[D], path: Path) -> D:
    return parse(kind, read_json(path) if path.is_file() else {}, str(path))


def parse(kind: type[D], content: dict[str, Any], name: str) -> D:
    """A null counts as an absent key, except in a field that may be None."""
    nullable = {key for key, field in kind.model_fields.items() if type(None) in get_args(field.annotation)}
    try:
        return kind.model_validate({key: it for key, it in content.items() if it is not None or key in nullable})
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        problem = "is missing" if first["type"] == "missing" else f"is {first['input']!r:.80} ({first['msg']})"
        unsupported = first["type"] in ("literal_error", "union_tag_invalid", "too_long")
        remedy = "choose another model: Moebox cannot run this one exactly" if unsupported else None
        raise MoeboxError(f"in {name}, {field} {problem}", remedy or f"correct it, or {DOWNLOAD_AGAIN}") from error
