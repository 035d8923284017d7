"""A REF says where a model comes from: `owner/repo[:QUANT]`, a page on Hugging Face, or a local path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from engine.errors import MoeboxError

MAX_REF_CHARS = 4096
HUB_SITES = ("huggingface.co", "www.huggingface.co", "hf.co")
REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
WITH_QUANT = re.compile(r"(.+):(\w[\w.+-]*)", re.ASCII)
FORMS = "use owner/repo[:QUANT], the address of a Hugging Face page, or the full path of a .gguf file or a checkpoint"


@dataclass(frozen=True)
class Ref:
    location: str  # owner/repo, or an absolute path
    quant: str | None = None  # a type such as Q8_0, or the name of a GGUF file or a folder in the repo

    def __str__(self) -> str:
        return f"{self.location}:{self.quant}" if self.quant else self.location

    @property
    def is_local(self) -> bool:
        return self.location.startswith("/")

    def covers(self, other: "Ref") -> bool:
        """Whether `other` is what this asks for. With no QUANT, any will do."""
        fold = str if self.is_local else str.lower
        same_quant = not self.quant or self.quant.lower() == (other.quant or "").lower()
        return fold(self.location) == fold(other.location) and same_quant


def parse_ref(text: str) -> Ref:
    text = text.strip()
    if len(text) > MAX_REF_CHARS or not text.isprintable():
        raise _not_a_ref(text)
    if text.startswith("modelscope:"):
        raise MoeboxError("ModelScope is not supported yet", "download the model, and pull its local path")
    if (page := _page_path(text)) is not None:
        return _parse_page(text, page)
    location, quant = split_quant(text)
    if location.startswith("/"):
        return Ref(os.path.normpath(location), quant)
    if not REPO.fullmatch(location) or location.endswith(".gguf"):
        raise _not_a_ref(text)
    return Ref(location, quant)


def split_quant(text: str) -> tuple[str, str | None]:
    match = WITH_QUANT.fullmatch(text)
    is_file_with_colon = text.startswith("/") and text.endswith(".gguf")
    return (match[1], match[2]) if match and not is_file_with_colon else (text, None)


def absolute_ref(text: str) -> str:
    """Spells a local path out in full, since the daemon has a working folder of its own."""
    exists = os.path.exists(text) or os.path.exists(split_quant(text)[0])  # noqa: PTH110 (never raises)
    is_file_name = text.endswith(".gguf") and ":" not in text and _page_path(text) is None
    if exists or is_file_name or text.startswith(("./", "../", "~/")):
        return str(Path(text).expanduser().absolute())
    return text


def _page_path(text: str) -> str | None:
    address = _without_scheme(text)
    mirror = _without_scheme(os.environ.get("HF_ENDPOINT", "")).rstrip("/")
    for site in filter(None, (mirror, *HUB_SITES)):
        if address.startswith(f"{site}/"):
            return re.split("[?#]", address.removeprefix(site))[0]
    return None


def _parse_page(text: str, path: str) -> Ref:
    parts = PurePosixPath(unquote(path)).parts[1:]
    repo, quant = split_quant("/".join(parts[:2]))
    if not REPO.fullmatch(repo) or parts[0] in ("datasets", "spaces"):
        raise _not_a_ref(text)
    match parts[2:]:
        case ("tree" | "blob" | "resolve", revision, *_) if revision != "main":
            raise MoeboxError(f"only a repo's main branch can be pulled, not {revision!r:.80}", f"pull {repo}")
        case ("blob" | "resolve", _, *_, file) if file.endswith(".gguf"):
            return parse_ref(f"{repo}:{file}")
        case ("tree", _, *_, folder):
            return parse_ref(f"{repo}:{folder}")
    return Ref(repo, quant)


def _without_scheme(address: str) -> str:
    return re.sub("^https?://", "", address)


def _not_a_ref(text: str) -> MoeboxError:
    return MoeboxError(f"{text!r:.200} does not name a model", FORMS)
