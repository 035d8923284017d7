"""Turns a REF into a GGUF file that the engine can run. What it cannot run is refused before any weight is fetched."""

import contextlib
import functools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from appliance.library.conversion import conversion_kind, convert_in_child, converted_bytes
from appliance.library.download import Downloader
from appliance.library.huggingface import Listing, list_repo
from appliance.library.job import Job
from appliance.library.quants import choose_quant, find_quant, list_quants
from appliance.library.refs import Ref
from engine.convert import check_config, checkpoint_files
from engine.errors import MoeboxError
from engine.families import build_graph
from engine.modelfile.header import read_header
from engine.modelfile.model import ModelFile, open_model
from engine.text.tokenizer import check_tokenizer
from engine.units import MIB

CONFIG = "config.json"
MAX_CONFIG_BYTES = 16 * MIB


@dataclass(frozen=True)
class Fetched:
    source: Ref  # with its QUANT settled, unless the file is the user's own
    path: Path
    size_bytes: int
    architecture: str


def fetch(ref: Ref, work: Path, target: Path, job: Job) -> Fetched:
    """Makes `target` by way of the folder `work`, where a later call finds what this one has saved.

    A local GGUF file is only checked, and stays where it is.
    """
    if not ref.is_local:
        with contextlib.closing(Downloader(job)) as downloader:
            quant, made = _from_hub(list_repo(ref.location, job), ref.quant, work, downloader, job)
    elif (Path(ref.location) / CONFIG).is_file() and any(Path(ref.location).glob("*.safetensors")):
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
    return Fetched(Ref(ref.location, quant), made.replace(target), model.size_bytes, architecture)


def _from_hub(listing: Listing, wanted: str | None, work: Path, downloader: Downloader, job: Job) -> tuple[str, Path]:
    folder = work / listing.revision
    for other_revision in set(work.glob("*")) - {folder}:
        shutil.rmtree(other_revision)
    quants = list_quants(listing.files)
    is_checkpoint = CONFIG in listing.files and any(path.endswith(".safetensors") for path in listing.files)
    if is_checkpoint and not (wanted and find_quant(quants, wanted)):
        kind = conversion_kind(wanted)
        _download_checkpoint(listing, kind, folder, downloader)
        return kind, _convert(folder, kind, work, job)
    if not quants:
        raise MoeboxError(
            f"{listing.repo} has neither a GGUF file nor a safetensors checkpoint", "pull a repo that has one"
        )
    quant = choose_quant(listing.repo, quants, wanted)
    file = listing.files[quants[quant]]
    header = read_header(functools.partial(downloader.read, file), file.size, file.path)
    tensors = {tensor.name: tensor for tensor in header.tensors}
    _architecture(ModelFile((Path(file.path),), header.metadata, tensors, file.size))
    downloader.save([file], folder)
    # A file's name is kept as it was given, so that the same REF finds this model again.
    return wanted if wanted and wanted.endswith(".gguf") else quant, folder / file.path


def _download_checkpoint(listing: Listing, kind: str, folder: Path, downloader: Downloader) -> None:
    file, config = listing.files[CONFIG], None
    if file.size <= MAX_CONFIG_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            config = json.loads(downloader.read(file, 0, file.size))
    if not isinstance(config, dict):
        raise MoeboxError(f"the {CONFIG} of {listing.repo} is not a model's configuration", "pull another repo")
    check_config(config)
    files = [listing.files[path] for path in checkpoint_files(listing.files)]
    downloader.save(files, folder, spare_bytes=converted_bytes(sum(each.size for each in files), kind))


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
