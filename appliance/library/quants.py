"""Chooses among a repo's GGUF files by the QUANT in their names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from engine.errors import MoeboxError

QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F16|F32|FP16|(?:MX|NV)FP4\w*)(?![A-Z0-9])")
SHARD = re.compile(r"-(\d{5})-of-\d{5}(?=\.gguf$)")
NOT_A_MODEL = re.compile("mmproj|^imatrix|imatrix.gguf$", re.IGNORECASE)


def list_quants(paths: Iterable[str]) -> dict[str, str]:
    """Each model's file, or first shard, by the QUANT that selects it: its type, or its name where types repeat."""
    labels = {path: _label(path) for path in sorted(paths) if _is_model(path)}
    uses = Counter(labels.values())
    return {label if label and uses[label] == 1 else _spell(path): path for path, label in labels.items()}


def find_quant(quants: Mapping[str, str], wanted: str | None) -> str | None:
    """The one key that `wanted` selects, by type or by file name. Nothing selects a repo's only file."""
    found = [
        quant
        for quant, path in quants.items()
        if wanted is None or wanted.lower() in (quant.lower(), PurePosixPath(path).name.lower())
    ]
    return found[0] if len(found) == 1 else None


def choose_quant(repo: str, quants: Mapping[str, str], wanted: str | None) -> str:
    quant = find_quant(quants, wanted)
    if quant is None:
        cause = f"{wanted} does not select one GGUF file of {repo}" if wanted else f"{repo} has {len(quants)} quants"
        raise MoeboxError(cause, f"pull {repo}:QUANT, with one of {', '.join(quants)}")
    if SHARD.search(quants[quant]):
        raise MoeboxError(
            f"{repo}:{quant} is split into shards, which cannot be pulled yet",
            "choose a quant in one file, or merge the shards with `llama-gguf-split --merge` and pull the result",
        )
    return quant


def _is_model(path: str) -> bool:
    shard = SHARD.search(path)
    is_first = not shard or int(shard[1]) == 1
    return path.endswith(".gguf") and is_first and not NOT_A_MODEL.search(PurePosixPath(path).name)


def _label(path: str) -> str | None:
    found: list[str] = QUANT.findall(PurePosixPath(path).stem.upper())
    return found[-1] if found else None


def _spell(path: str) -> str:
    """A path, in the characters that a REF allows after its colon."""
    return re.sub(r"[^\w.+-]", "-", path, flags=re.ASCII).lstrip(".+-")
