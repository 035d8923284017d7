"""Chooses among a repo's GGUF files by the QUANT in their names."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from appliance.library.refs import AUTO
from engine.errors import MoeboxError
from engine.modelfile.shards import first_shard

QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F16|F32|FP16|(?:MX|NV)FP4\w*)(?![A-Z0-9])")

Candidates = Mapping[str, Sequence[str]]  # the files of each thing that may be a model, by the first of them


def list_candidates(paths: Iterable[str]) -> Candidates:
    found: dict[Path, list[str]] = {}
    for path in sorted(path for path in paths if path.endswith(".gguf")):
        found.setdefault(first_shard(Path(path)), []).append(path)
    return {files[0]: files for files in found.values()}


def selected(candidates: Candidates, wanted: str | None, is_model: Callable[[str], bool]) -> list[str]:
    """The models that `wanted` names: by type or any shard's name, else by folder, else by type without its `UD-`."""
    if wanted is None:
        return list(filter(is_model, candidates))
    for found in (
        [*(first for first in candidates if _label(first) == wanted.upper()), *_named(candidates, wanted)],
        [first for first in candidates if Path(first).parent.name.lower() == wanted.lower()],
        [first for first in candidates if _label(first) == f"UD-{wanted.upper()}"],
    ):
        if models := list(filter(is_model, found)):
            return models
    return []


def choose_quant(
    repo: str, candidates: Candidates, wanted: str | None, is_model: Callable[[str], bool]
) -> tuple[str, str]:
    """A QUANT that selects one model, and its first file. A companion that is named is explained when it is read."""
    found = selected(candidates, wanted, is_model) or _named(candidates, wanted or "")
    if len(found) == 1:
        label = _label(found[0])
        # Any other spelling is kept as it was given, so that the same REF finds this model again.
        return wanted if wanted and wanted.upper() != label else label or _spell(found[0]), found[0]
    if not (quants := name_quants(filter(is_model, candidates)).values()):
        raise no_model(repo)
    cause = f"{wanted} does not select one GGUF file of {repo}" if wanted else f"{repo} has {len(quants)} quants"
    raise MoeboxError(
        cause, f"pull {repo}:{AUTO} for the best on this machine, or {repo}:QUANT with one of {', '.join(quants)}"
    )


def name_quants(firsts: Iterable[str]) -> dict[str, str]:
    """For the first file of each of a repo's models, the shortest QUANT that selects it."""
    labels = {path: _label(path) for path in firsts}
    uses = Counter(labels.values())
    return {path: label if label and uses[label] == 1 else _spell(path) for path, label in labels.items()}


def no_model(repo: str) -> MoeboxError:
    return MoeboxError(f"{repo} has neither a model's GGUF file nor a checkpoint", "pull a repo that has one")


def _named(candidates: Candidates, name: str) -> list[str]:
    return [
        first
        for first, files in candidates.items()
        if any(name.lower() in (Path(file).name.lower(), _spell(file).lower()) for file in files)
    ]


def _label(path: str) -> str | None:
    """The last type in the file's name, or else in its folder's."""
    found: list[str] = QUANT.findall(path.upper())
    return found[-1] if found else None


def _spell(path: str) -> str:
    """A path, in the characters that a REF allows after its colon."""
    return re.sub(r"[^\w.+-]", "-", path, flags=re.ASCII).lstrip(".+-")
