"""A model in 1,148 shards, as one is published."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.step import Segment
from engine.modelfile import mapping
from engine.modelfile.model import open_model
from engine.modelfile.stamps import FileChanged
from engine.units import MIB
from tests.support import ggufs, headers
from tests.support.daemon import environment, wait_for
from tests.support.engines import on_nodes
from tests.support.hub import OnDisk
from tests.support.models import tiny_gguf
from tests.support.serving import planned

PUBLISHED = 1148
STEP = [Segment([1, 2, 3], 0, [[0]])]
# `moebox`, where no process may open more files than is usual.
CONFINED = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
from appliance.cli.main import main
main()
"""


def split(source, folder, count):
    """The first shards hold a tensor each, and the others none."""
    folder.mkdir()
    stored = ggufs.read(source)[1]
    paths = headers.write_shards(folder / "m-Q8_0.gguf", shards := headers.split(*headers.parts(source), count))
    assert all(len(tensors) <= 1 for _, tensors in shards)
    for tensor in open_model(paths[0]).tensors.values():
        with paths[tensor.shard].open("r+b") as file:
            file.seek(tensor.offset)
            file.write(stored[tensor.name][0].tobytes())
    return paths


@pytest.fixture(scope="module")
def published(tmp_path_factory, gguf_file):
    return split(gguf_file, tmp_path_factory.mktemp("published") / "m", PUBLISHED)


def test_it_equals_the_whole_file_and_holds_no_file_open(published, gguf_file, monkeypatch):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    backend = CpuBackend(*planned(published[700]))
    assert len(os.listdir("/proc/self/fd")) < before + 10  # noqa: PTH208
    expected, looks = CpuBackend(*planned(gguf_file)).run(STEP).copy(), []
    monkeypatch.setattr(mapping, "RECHECK_SECONDS", float("inf"))
    monkeypatch.setattr(os, "stat", lambda *given, stat=os.stat, **more: looks.append(given) or stat(*given, **more))
    assert (backend.run(STEP) == expected).all() and not looks


def test_it_is_read_into_arenas_where_1024_files_may_be_open(published, gguf_file):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        backend = CpuBackend(*on_nodes(published[0], (1, 1)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (backend.run(STEP) == CpuBackend(*on_nodes(gguf_file, (1, 1))).run(STEP)).all()


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("how", ["cut short", "written over"])
def test_the_next_step_notices_a_change_to_any_shard(tmp_path, monkeypatch, count, is_moved, how):
    whole = tiny_gguf("granitemoe", "Q8_0")
    path = split(whole, tmp_path / "m", count)[5] if count > 1 else shutil.copyfile(whole, tmp_path / "m.gguf")
    backend = CpuBackend(*planned(path))
    monkeypatch.setattr(mapping, "RECHECK_SECONDS", float("inf"), raising=False)
    path = path.rename(tmp_path / "moved") if is_moved else path
    backend.run(STEP)
    with path.open("r+b") as file:
        file.truncate(file.seek(-2000, os.SEEK_END)) if how == "cut short" else file.write(b"X")
    with pytest.raises(FileChanged, match=None if is_moved else how):
        backend.run(STEP)


@pytest.mark.slow
def test_it_runs_where_1024_files_may_be_open(published, gguf_file, tmp_path):
    def perplexity(path):
        command = [sys.executable, "-c", CONFINED, "perplexity", path, tmp_path / "text", "--threads", "1", "--json"]
        done = subprocess.run(command, env=environment(tmp_path / "home"), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "text").write_text("The user asks a question, and the assistant answers it. " * 200)
    assert perplexity(published[0].parent) == perplexity(gguf_file)


@pytest.mark.slow
def test_it_is_compared_pulled_scanned_and_removed(pull, library, hub, home, store, published):
    hub.repos["org/many"] = {path.name: path.read_bytes() for path in published}
    (row,) = wait_for(lambda: (view := library.quants("org/many")).state != "reading" and view).quants
    assert (row.state, row.shards) == ("fits", PUBLISHED)
    assert pull("org/many").state == "done"
    (model,) = store.models()
    assert [path.read_bytes() for path in open_model(model.path).paths] == [path.read_bytes() for path in published]
    library.delete_file(model)
    assert not list((home.path / "models").iterdir())
    library.scan(str(published[0].parent))
    assert wait_for(lambda: (view := library.scanned()).state == "done" and view).folders[0].models == ("m-Q8_0",)


@pytest.mark.slow
def test_the_headers_of_large_shards_cost_little(library, hub, published, tmp_path):
    for path in (folder := shutil.copytree(published[0].parent, tmp_path / "large")).iterdir():
        os.truncate(path, 100 * MIB)
    hub.repos["org/many"] = {path.name: OnDisk(path) for path in folder.iterdir()}
    (row,) = wait_for(lambda: (view := library.quants("org/many")).state != "reading" and view).quants
    assert row.state == "fits" and hub.asked_bytes() < 20 * MIB and len(hub.seen) < PUBLISHED + 10
