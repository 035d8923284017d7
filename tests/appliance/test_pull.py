import contextlib
import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest

from appliance.errors import Conflict
from appliance.library import download
from appliance.library.conversion import converted_bytes
from appliance.library.job import Job
from appliance.library.library import Library
from appliance.library.refs import parse_ref
from engine.errors import MoeboxError
from engine.modelfile.header import FIRST_READ
from engine.modelfile.model import open_model
from tests.support import ggufs, headers
from tests.support.daemon import wait_for
from tests.support.hub import loopback_hub

FILE = "tiny-Q8_0.gguf"
HEADER = None  # a GGUF file's first request is for its header


@pytest.fixture
def weights(gguf_file):
    return gguf_file.read_bytes()


@pytest.fixture
def library(home, store, hub, weights, monkeypatch):
    monkeypatch.setattr(download, "BACK_OFF_SECONDS", (0, 0, 0))
    hub.repos["org/tiny"] = {FILE: weights, "README.md": b"hello"}
    with contextlib.closing(Library(home, store)) as library:
        yield library


@pytest.fixture
def pull(library):
    def run(ref, name=None):
        job_id = library.pull(parse_ref(str(ref)), name).id
        wait_for(lambda: library.job(job_id).state != "running")
        return library.job(job_id)

    return run


@pytest.fixture
def shards(hub, gguf_file, tmp_path):
    """The files of a split model on disk, which org/split also holds, in a quant's folder."""
    folder = tmp_path / "shards"
    folder.mkdir()
    ggufs.write(folder / "m.gguf", *ggufs.read(gguf_file), split_max_tensors=12, small_first_shard=True)
    hub.repos["org/split"] = {f"Q8_0/{path.name}": path.read_bytes() for path in folder.iterdir()}
    return sorted(folder.iterdir())


def saved(home):
    return [path for path in (home.path / "downloads").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "faults",
    [
        [],
        ["ignore range"] * 2,
        ["drop", "ignore range", "drop", "ignore range"],
        ["drop"] * 12,
        [429, 503, HEADER, 429, 500, 429],
        [HEADER, "corrupt"],
    ],
    ids=str,
)
def test_the_right_bytes_arrive_whatever_the_hub_does(pull, hub, store, home, weights, faults):
    hub.faults, hub.api_faults = list(faults), [429, 502] if faults else []
    assert pull("org/tiny").state == "done"
    (model,) = store.models()
    assert (model.name, model.source, model.size_bytes) == ("tiny", "org/tiny:Q8_0", len(weights))
    assert model.path.read_bytes() == weights
    assert not hub.faults and not saved(home) and not store.pulls()


def test_a_stalled_download_resumes(pull, hub, weights, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    hub.faults = [HEADER, "stall"]
    assert pull("org/tiny").state == "done"
    assert hub.ranges(FILE)[-1] == f"bytes={len(weights) // 2}-{len(weights) - 1}"


def test_retries_are_bounded_and_the_bytes_are_kept(pull, hub, store, weights):
    hub.faults = [HEADER, "drop", *[503] * 10]
    assert "after 4 tries (HTTP 503)" in pull("org/tiny").failure.cause
    assert not store.models() and not store.pulls()
    hub.faults = []
    assert pull("org/tiny").state == "done"
    assert hub.ranges(FILE)[-1].startswith(f"bytes={len(weights) // 2}-")


def test_the_wait_that_a_hub_asks_for_is_kept(monkeypatch):
    job, waits = Job("m", "o/m"), []
    monkeypatch.setattr(job, "sleep", waits.append)
    for asked in ({"RateLimit": '"api";r=0;t=55'}, {"Retry-After": "7"}, {"Retry-After": "99999"}):
        with pytest.raises(download.Transient) as raised:
            download.raise_if_transient(429, asked)
        download.Retries("a file", job).wait_after(raised.value)
    assert [wait for wait in waits if wait] == [55, 7, download.MAX_WAIT_SECONDS]


def test_a_wrong_hash_never_reaches_the_library(pull, hub, home, store):
    hub.faults = [HEADER, "corrupt", "corrupt"]
    assert "SHA-256" in pull("org/tiny").failure.cause
    assert not store.models() and not saved(home) and not home.model_file("tiny").exists()


def test_a_cancelled_pull_ends_though_stalled_and_leaves_nothing(library, hub, home, store, weights, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3600")
    hub.faults = [HEADER, "stall"]
    job = library.pull(parse_ref("org/tiny"), None)
    wait_for(lambda: library.job(job.id).progress.done_bytes == len(weights) // 2)
    assert library.pull(parse_ref("org/tiny"), None).id == job.id
    assert library.cancel(job.id).state == "cancelled"
    assert not saved(home) and not store.pulls()


def test_a_small_disk_is_refused_first(pull, hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2048))
    assert "2.0 KiB is free" in pull("org/tiny").failure.cause
    assert len(hub.ranges(FILE)) == 1


def test_a_disk_that_fills_keeps_the_bytes_until_they_are_discarded(pull, library, home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in pull("org/tiny").failure.cause
    assert saved(home)
    assert library.discard_pull("org/tiny") and not saved(home)
    assert not library.jobs() and not library.discard_pull("org/tiny")


def test_a_failed_pull_that_saved_nothing_can_be_discarded(pull, library):
    assert pull("org/none").state == "failed"
    assert library.discard_pull("none") and not library.jobs()


def test_cancelling_a_failed_job_spares_the_bytes_of_its_second_try(pull, library, hub, home, weights):
    hub.faults = [HEADER, *[503] * 4, HEADER, "stall"]
    failed, running = pull("org/tiny"), library.pull(parse_ref("org/tiny"), None)
    wait_for(lambda: library.job(running.id).progress.done_bytes == len(weights) // 2)
    assert library.cancel(failed.id).state == "failed"
    assert saved(home) and [job.id for job in library.jobs()] == [running.id]


@pytest.mark.parametrize(
    ("config", "stored", "kind", "converted"),
    [
        ({"torch_dtype": "bfloat16"}, 64, "Q8_0", 34),
        ({"dtype": "float32"}, 128, "Q8_0", 34),
        ({"quantization_config": {"quant_method": "fp8"}}, 32, "Q8_0", 34),
        ({"quantization_config": {"quant_method": "fp8"}, "dtype": "float32"}, 32, "BF16", 64),
        ({"quantization_config": {"quant_method": "mxfp4"}}, 17, "Q4_0", 17),
        ({"quantization_config": {"quant_method": "mxfp4"}}, 64, "F32", 128),
    ],
)
def test_the_room_for_32_weights_follows_from_how_they_are_stored(config, stored, kind, converted):
    assert converted_bytes(stored, config, kind) == converted


def test_an_fp8_checkpoint_is_refused_before_its_weights_where_only_they_would_fit(
    pull, hub, checkpoint_folder, monkeypatch
):
    hub.add_folder("org/moe", checkpoint_folder)
    files, fp8 = hub.repos["org/moe"], {"quant_method": "fp8", "weight_block_size": [128, 128]}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"quantization_config": fp8}).encode()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.8 * sum(map(len, files.values()))))
    assert "is free" in pull("org/moe").failure.cause
    assert not hub.ranges("model.safetensors")


@pytest.mark.parametrize("path", ["../../../../x.gguf", "{outside}/x.gguf"])
def test_a_listing_cannot_write_outside_the_library(tmp_path, path):
    file = download.RemoteFile(path.format(outside=tmp_path), 1, None, "", {}, None)
    downloader = download.Downloader(Job("m", "o/m"))
    with contextlib.closing(downloader), pytest.raises(MoeboxError, match="outside its repo"):
        downloader.save([file], tmp_path / "a/b/c/d")
    assert not list(tmp_path.iterdir())


def test_the_token_stays_with_the_hub(pull, hub):
    with loopback_hub() as hub.cdn:
        hub.cdn.repos, hub.gated_token = hub.repos, "hf_secret"
        assert pull("org/tiny").state == "done"
    assert {seen.authorization for seen in hub.seen} == {"Bearer hf_secret"}
    assert {seen.authorization for seen in hub.cdn.seen} == {None}


def test_a_gated_repo_says_what_is_missing(pull, hub, monkeypatch):
    hub.gated_token = "hf_another"
    assert "has no access" in pull("org/tiny").failure.cause
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "there is no token" in pull("org/tiny").failure.cause


def test_an_unknown_repo_is_named(pull):
    assert "does not serve org/none (HTTP 404)" in pull("org/none").failure.cause


def test_an_unknown_architecture_is_refused_from_the_header(pull, hub, weights):
    hub.repos["org/tiny"] = {FILE: weights.replace(b"granitemoe", b"marblemoes")}
    assert "marblemoes" in pull("org/tiny").failure.cause
    assert hub.ranges(FILE) == [f"bytes=0-{FIRST_READ - 1}"]


def test_quants_are_listed_chosen_and_pulled_once(pull, hub, store, weights):
    hub.repos["org/tiny"]["more/tiny-Q4_0.gguf"] = weights
    assert "Q4_0, Q8_0" in pull("org/tiny").failure.remedy
    assert pull("org/tiny:q4_0").state == "done"
    hub.seen.clear()
    assert pull("org/tiny:Q4_0").state == pull(f"{hub.url}/org/tiny").state == "done"
    assert not hub.seen
    with pytest.raises(Conflict, match="taken by org/tiny:Q4_0"):
        pull("org/tiny:Q8_0")
    assert pull("org/tiny:Q8_0", "tiny:8").state == "done"
    assert [model.source for model in store.models()] == ["org/tiny:Q4_0", "org/tiny:Q8_0"]


def test_shards_are_pulled_restored_and_removed_as_one_model(pull, library, hub, home, store, shards):
    assert pull("org/tiny").state == "done"
    for ref in ("org/split", "org/split:Q8_0"):
        job = pull(ref)
        assert job.state == "done"
        model, other = store.models()
        paths = open_model(model.path).paths
        assert [path.read_bytes() for path in paths] == [path.read_bytes() for path in shards]
        assert (model.source, model.size_bytes) == ("org/split:Q8_0", sum(path.stat().st_size for path in shards))
        paths[1].unlink()
    library.delete_file(model)
    assert list((home.path / "models").iterdir()) == [other.path] and not saved(home)


@pytest.mark.parametrize("fault", ["missing", "cut short", "type 999", "I32"])
def test_every_shard_is_checked_before_any_weight(pull, hub, home, shards, gguf_file, fault):
    files, last = hub.repos["org/split"], f"Q8_0/{shards[-1].name}"
    if fault == "missing":
        del files[last]
    elif fault == "cut short":
        files[last] = files[last][:-100]
    else:
        parts = headers.split(*headers.parts(gguf_file), len(shards))
        name, (shape, _) = parts[-1][1].popitem()
        parts[-1][1][name] = shape, 26 if fault == "I32" else 999
        headers.write_shards(shards[0].with_name("m.gguf"), parts)
        files |= {f"Q8_0/{path.name}": path.read_bytes() for path in shards}
    cause = pull("org/split").failure.cause
    assert shards[-1].name in cause and fault in cause
    assert all(int(seen.range.partition("-")[2]) < FIRST_READ for seen in hub.seen if seen.range) and not saved(home)


def test_a_repos_companions_are_told_from_its_models_by_header(pull, hub, store, shards, weights, tmp_path):
    for name, kind in (("vision-Q8_0.gguf", "mmproj"), ("calibration.gguf", "imatrix")):
        path = headers.write(tmp_path / name, {"general.type": kind}, {"t": ((32,), 0)})
        hub.repos["org/split"][name] = path.read_bytes()
    assert pull("org/split").state == pull("org/split:Q8_0", "again").state == "done"
    assert "is an importance matrix" in pull("org/split:calibration.gguf", "other").failure.cause
    hub.repos["org/split"]["m-Q4_0-imatrix.gguf"] = weights
    assert pull("org/split", "other").failure.remedy.endswith("one of Q8_0, Q4_0")


def test_local_shards_are_used_where_they_are(pull, library, store, shards):
    assert pull(shards[-1]).state == pull(shards[0].parent).state == "done"
    assert [model.name for model in store.models()] == ["m", "shards"]
    for model in store.models():
        assert (model.path, model.size_bytes) == (shards[0], sum(path.stat().st_size for path in shards))
        library.delete_file(model)
    assert all(path.exists() for path in shards)


def test_a_deleted_file_is_pulled_again(pull, store):
    pull("org/tiny")
    store.set_should_run("tiny", True)
    (model,) = store.models()
    model.path.unlink()
    assert pull("org/tiny").state == "done"
    assert store.models() == [model] and model.path.exists()


def test_a_checkpoint_is_converted_and_then_deleted(pull, hub, home, store, checkpoint_folder, gguf_file):
    hub.add_folder("org/moe", checkpoint_folder)
    hub.repos["org/moe"]["pytorch_model.bin"] = b"a second copy"
    assert pull("org/moe").state == "done"
    (model,) = store.models()
    types = [{name: each.type for name, each in open_model(path).tensors.items()} for path in (model.path, gguf_file)]
    assert types[0] == types[1]
    assert (model.source, model.architecture) == ("org/moe:Q8_0", "granitemoe")
    assert not hub.ranges("pytorch_model.bin") and not saved(home)


@pytest.mark.parametrize(
    ("quant", "config", "cause"),
    [(":Q4_K_M", None, "Q4_K_M"), ("", json.dumps({"model_type": "bert"}), "bert"), ("", "<html>", "configuration")],
)
def test_a_checkpoint_is_refused_before_its_weights(pull, hub, checkpoint_folder, quant, config, cause):
    hub.add_folder("org/moe", checkpoint_folder)
    if config:
        hub.repos["org/moe"]["config.json"] = config.encode()
    assert cause in pull(f"org/moe{quant}").failure.cause
    assert not hub.ranges("model.safetensors")


def test_the_converters_refusal_is_passed_on(pull, checkpoint_folder, tmp_path):
    folder = shutil.copytree(checkpoint_folder, tmp_path / "cut")
    os.truncate(folder / "model.safetensors", 100_000)
    assert "model.safetensors" in pull(folder).failure.cause


def test_local_files_outlive_their_removal(pull, library, store, checkpoint_folder, gguf_file, tmp_path):
    own = shutil.copy(gguf_file, tmp_path / "own.gguf")
    before = sorted(checkpoint_folder.iterdir())
    assert pull(own).state == pull(f"{checkpoint_folder}:f16", "converted").state == "done"
    converted, in_place = store.models()
    assert in_place.path == own and converted.source == f"{checkpoint_folder}:F16"
    for model in (converted, in_place):
        library.delete_file(model)
    assert own.exists() and sorted(checkpoint_folder.iterdir()) == before and not converted.path.exists()
