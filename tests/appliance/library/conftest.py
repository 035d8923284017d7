import contextlib
from dataclasses import replace

import pytest

from appliance.library import fetch, picker
from appliance.library.library import Library
from appliance.library.refs import parse_ref
from appliance.planning import snapshot
from tests.support import ggufs
from tests.support.daemon import wait_for


@pytest.fixture(autouse=True)
def _no_waits(monkeypatch, hub):
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", hub.url)
    monkeypatch.setattr(fetch, "BACKGROUND", replace(fetch.BACKGROUND, back_off=(0, 0, 0)))
    monkeypatch.setattr(picker, "INTERACTIVE", replace(picker.INTERACTIVE, back_off=(0,)))
    monkeypatch.setattr(snapshot, "measured", lambda machine, home: machine)


@pytest.fixture
def restart(home, store):
    """Closes the last library, and opens another on the same data folder."""
    with contextlib.ExitStack() as stack:

        def run(host=None):
            stack.close()
            return stack.enter_context(contextlib.closing(Library(home, store, host)))

        yield run


@pytest.fixture
def weights(gguf_file):
    return gguf_file.read_bytes()


@pytest.fixture
def library(restart, hub, weights):
    hub.repos["org/tiny"] = {"tiny-Q8_0.gguf": weights, "README.md": b"hello"}
    return restart()


@pytest.fixture
def pull(library):
    def run(ref, name=None):
        job_id = library.pulls.pull(parse_ref(str(ref)), name).id
        wait_for(lambda: library.pulls.job(job_id).state != "running")
        return library.pulls.job(job_id)

    return run


@pytest.fixture
def shards(hub, gguf_file, tmp_path):
    """The files of a split model on disk, which org/split also holds, in a quant's folder."""
    folder = tmp_path / "shards"
    folder.mkdir()
    ggufs.write(folder / "m.gguf", *ggufs.read(gguf_file), split_max_tensors=12, small_first_shard=True)
    hub.repos["org/split"] = {f"Q8_0/{path.name}": path.read_bytes() for path in folder.iterdir()}
    return sorted(folder.iterdir())
