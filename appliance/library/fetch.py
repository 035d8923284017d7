"""Turns a REF into a GGUF file that the engine can run. What it cannot run is refused before any weight is fetched."""

import contextlib
import functools
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from appliance.library.conversion import conversion_kind, convert_in_child, converted_bytes
from appliance.library.download import Downloader, RemoteFile
from appliance.library.huggingface import Listing, list_repo
from appliance.library.job import Job
from appliance.library.quants import choose_quant, list_candidates, quant_sizes, selected
from appliance.library.refs import Ref
from engine.convert import check_config, checkpoint_files
from engine.errors import MoeboxError
from engine.families import build_graph
from engine.modelfile.checkpoints import CONFIG, file_names, is_checkpoint
from engine.modelfile.header import FIRST_READ, Header, Tally, read_header, read_opening
from engine.modelfile.kinds import Companion, refuse_companion
from engine.modelfile.model import ModelFile, open_model, read_model
from engine.modelfile.shards import model_name, named_shards, shard_path
from engine.text.tokenizer import check_tokenizer
from engine.units import MIB

MAX_CONFIG_BYTES = 16 * MIB


@dataclass(frozen=True)
class Fetched:
    source: Ref  # with its QUANT settled, unless the file is the user's own
    path: Path  # the first shard, if there are several
    size_bytes: int
    architecture: str


def fetch(ref: Ref, work: Path, target: Path, job: Job) -> Fetched:
    """Makes `target`, or its shards, by way of the folder `work`, where a later call finds what this one has saved.

    A local GGUF file is only checked, and stays where it is.
    """
    if not ref.is_local:
        with contextlib.closing(Downloader(job)) as downloader:
            quant, made = _from_hub(list_repo(ref.location, job), ref.quant, work, downloader, job)
    elif is_checkpoint(file_names(Path(ref.location))):
        quant = conversion_kind(ref.quant)
        made = _convert(Path(ref.location), quant, work, job)
    else:
        model = open_model(Path(ref.location))
        if ref.quant:
            raise MoeboxError(f"{ref.location} is GGUF already, and is never re-quantised", f"leave out :{ref.quant}")
        return Fetched(ref, model.paths[0], model.size_bytes, _architecture(model))
    model = open_model(made)
    architecture = _architecture(model)
    job.check()
    delete_model(target)
    targets = [shard_path(target, index, len(model.paths)) for index in range(len(model.paths))]
    for path, new_path in zip(model.paths, targets, strict=True):
        path.replace(new_path)
    return Fetched(Ref(ref.location, quant), targets[0], model.size_bytes, architecture)


def read_remote(ref: Ref) -> tuple[ModelFile, dict[str, int]]:
    """A hub model's headers, read by range, and the size of each quant that its repo has."""
    job = Job(ref.location, str(ref))
    with contextlib.closing(Downloader(job)) as downloader:
        listing = list_repo(ref.location, job)
        chosen = _read_chosen(listing, ref.quant, downloader)
    if chosen is None:
        raise MoeboxError(
            f"{ref.location} holds a checkpoint, which has no GGUF header to plan from",
            "name a repo of its GGUF files, or pull it first",
        )
    _, model = chosen
    # A projector or an importance matrix has a type in its name too, but far less than a bit for each weight.
    least = sum(math.prod(tensor.shape) for tensor in model.tensors.values()) // 8
    sizes = quant_sizes({path: file.size for path, file in listing.files.items()})
    return model, {quant: size for quant, size in sizes if size > least}


def delete_model(target: Path) -> None:
    """Deletes what `fetch` made for `target`: that file, or its shards."""
    for path in target.parent.glob(f"{target.stem}*{target.suffix}"):
        if model_name(path) == target.stem:
            path.unlink(missing_ok=True)


def _from_hub(listing: Listing, wanted: str | None, work: Path, downloader: Downloader, job: Job) -> tuple[str, Path]:
    folder = work / listing.revision
    for other_revision in set(work.glob("*")) - {folder}:
        shutil.rmtree(other_revision)
    chosen = _read_chosen(listing, wanted, downloader)
    if chosen is None:
        kind = conversion_kind(wanted)
        _download_checkpoint(listing, kind, folder, downloader)
        return kind, _convert(folder, kind, work, job)
    quant, model = chosen
    _architecture(model)
    downloader.save([listing.files[str(path)] for path in model.paths], folder)
    return quant, folder / model.paths[0]


def _read_chosen(listing: Listing, wanted: str | None, downloader: Downloader) -> tuple[str, ModelFile] | None:
    """The QUANT and the headers of the GGUF model that is meant, or None where the repo's checkpoint is."""
    candidates = list_candidates(listing.files)
    is_model = functools.cache(lambda path: _may_be_model(listing.files[path], downloader))
    if is_checkpoint(listing.files) and not (wanted and any(map(is_model, selected(candidates, wanted)))):
        return None
    quant, first = choose_quant(listing.repo, candidates, wanted, is_model)
    files = {Path(path): listing.files[path] for path in candidates[first]}

    def read(path: Path, tally: Tally) -> Header:
        return read_header(functools.partial(downloader.read, files[path]), files[path].size, str(path), tally)

    return quant, read_model(Path(first), read, files.__contains__)


def _may_be_model(file: RemoteFile, downloader: Downloader) -> bool:
    """Judges from one small range. A damaged file passes, and is explained if it is chosen."""
    start = downloader.read(file, 0, min(file.size, FIRST_READ))
    try:
        keys, tensor_count = read_opening(lambda offset, length: start[offset : offset + length], file.size, file.path)
        refuse_companion(keys, has_tensors=tensor_count > 0 or len(named_shards(Path(file.path))) > 1)
    except MoeboxError as error:
        return not isinstance(error, Companion)
    return True


def _download_checkpoint(listing: Listing, kind: str, folder: Path, downloader: Downloader) -> None:
    file, config = listing.files[CONFIG], None
    if file.size <= MAX_CONFIG_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            config = json.loads(downloader.read(file, 0, file.size))
    if not isinstance(config, dict):
        raise MoeboxError(f"the {CONFIG} of {listing.repo} is not a model's configuration", "pull another repo")
    check_config(config)
    files = [listing.files[path] for path in checkpoint_files(listing.files)]
    downloader.save(files, folder, spare_bytes=converted_bytes(sum(each.size for each in files), config, kind))


def _convert(checkpoint: Path, kind: str, work: Path, job: Job) -> Path:
    out = work / "converted" / "model.gguf"
    shutil.rmtree(out.parent, ignore_errors=True)
    out.parent.mkdir(parents=True)
    convert_in_child(checkpoint, out, kind, job)
    return out


def _architecture(model: ModelFile) -> str:
    """Refuses a model that a worker could not run."""
    graph = build_graph(model)
    check_tokenizer(model.metadata)
    return graph.architecture
