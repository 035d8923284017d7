"""A model's file that is deleted, replaced, written over or cut short while a real worker serves it."""

import errno
import mmap
import os
import shutil
import signal
import subprocess
import sys

import httpx
import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.backends.step import Segment
from engine.modelfile.stamps import FileChanged
from tests.support.daemon import children_of, environment, running_daemon, wait_for
from tests.support.models import tiny_gguf
from tests.support.serving import child, free_port, parrot_gguf, planned, status_of

# `moebox serve FILE`, which cuts its file once a long step has begun, where no check can come between.
CUT_IN_MID_STEP = """
import os, sys
from appliance.cli.main import main
from engine.backends.cpu.backend import CpuBackend
run = CpuBackend.run_stages
def cut(self, segments, *rest):
    if len(segments[0].tokens) > 20:
        os.truncate(sys.argv[2], 4096)
    return run(self, segments, *rest)
CpuBackend.run_stages = cut
main()
"""


def says(http, prompt="x"):
    answer = http.post("/v1/completions", json={"model": "parrot", "prompt": prompt, "max_tokens": 2}).json()
    return answer["error"]["message"] if "error" in answer else answer["choices"][0]["text"]


@pytest.fixture
def parrot(tmp_path):
    return parrot_gguf(tmp_path / "parrot.gguf", "ha", for_ever=True)


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_step_that_meets_the_end_of_a_cut_file_is_an_error_and_no_signal(tmp_path, monkeypatch, is_restored):
    """A file that looks as it did stands for a disk that failed one read."""
    path = shutil.copyfile(tiny_gguf("granitemoe", "Q8_0"), tmp_path / "model.gguf")
    backend, run, before = CpuBackend(*planned(path)), CpuBackend.run_stages, path.stat()

    def cut(*arguments):
        os.truncate(path, 4096)
        outputs = run(*arguments)
        if is_restored:
            os.truncate(path, before.st_size)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return outputs

    monkeypatch.setattr(CpuBackend, "run_stages", cut)
    with pytest.raises(FileChanged, match="could not be read from its disk" if is_restored else "was cut short"):
        backend.run([Segment([1, 2, 3], 0, [[0]])])


def test_links_modes_and_renames_are_no_change(tmp_path):
    path = shutil.copyfile(tiny_gguf("granitemoe", "Q8_0"), tmp_path / "model.gguf")
    backend, step = CpuBackend(*planned(path)), [Segment([1, 2, 3], 0, [[0]])]
    logits = backend.run(step).copy()
    (tmp_path / "link").hardlink_to(path)
    path.chmod(0o400)
    assert (backend.run(step) == logits).all()
    path.rename(tmp_path / "moved")
    assert (backend.run(step) == logits).all()


def test_a_file_that_its_server_has_lost_is_explained(monkeypatch):
    class Stale(mmap.mmap):
        def size(self):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    model = planned(tiny_gguf("granitemoe", "Q8_0"))
    monkeypatch.setattr(mmap, "mmap", Stale)
    with pytest.raises(FileChanged, match=r"could not be reached \(Stale file handle\)"):
        CpuBackend(*model)


def test_any_other_bus_error_still_ends_the_process():
    code = (
        "import mmap, os, numpy as np; from engine.backends.cpu import _native\n"
        "guard = _native.MappingGuard(np.frombuffer(mmap.mmap(-1, 4096), np.uint8))\n"
        "os.truncate(file := os.memfd_create(''), 4096); other = mmap.mmap(file, 4096); os.truncate(file, 0); other[0]"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == -signal.SIGBUS


@pytest.mark.slow
def test_serve_outlives_a_deletion_and_says_what_a_cut_in_mid_step_was(parrot, tmp_path):
    port, env = free_port(), environment(tmp_path / "home")
    command = (sys.executable, "-c", CUT_IN_MID_STEP, "serve", parrot, "--port", port, "--threads", 2)
    with (
        child(*command, env=env, stderr=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        wait_for(lambda: process.poll() is not None or status_of(http, "/health") == 200)
        (tmp_path / "link").hardlink_to(parrot)
        parrot.unlink()
        assert says(http) == "ha"
        (tmp_path / "link").rename(parrot)
        told = f"{parrot} was cut short while it was in use"
        assert says(http, "x" * 60).startswith(told)
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and told in log and "Traceback" not in log


@pytest.mark.slow
def test_the_daemon_tells_each_change_and_the_model_returns_with_its_file(parrot, tmp_path):
    def model():
        return daemon.http.get("/api/v1/models/parrot").json()

    other = parrot_gguf(tmp_path / "other.gguf", "ho", for_ever=True)
    original = shutil.copyfile(parrot, tmp_path / "original.gguf")
    with running_daemon(tmp_path / "home") as daemon:
        daemon.call("pull", parrot), daemon.call("start", "parrot", "--threads", 1)
        workers = children_of(daemon.process.pid)

        parrot.unlink()
        wait_for(lambda: "has been deleted" in daemon.call("ls").stderr)
        assert says(daemon.http) == "ha"
        shutil.copyfile(other, parrot)
        wait_for(lambda: "has been replaced" in model()["note"])
        assert (says(daemon.http), children_of(daemon.process.pid)) == ("ha", workers)
        assert daemon.call("restart", "parrot").returncode == 0
        assert (says(daemon.http), model()["note"]) == ("ho", None)

        shutil.copyfile(original, parrot)
        assert says(daemon.http).startswith(f"{parrot} was written over while it was in use")
        wait_for(lambda: says(daemon.http) == "ha")

        os.truncate(parrot, parrot.stat().st_size // 2)
        assert says(daemon.http).startswith(f"{parrot} was cut short while it was in use")
        failure = wait_for(lambda: model()["failure"])
        assert f"{parrot} is cut short" in failure["cause"] and "keeps trying" in failure["remedy"]
        shutil.copyfile(other, parrot)
        wait_for(lambda: says(daemon.http) == "ho")
        log = daemon.call("logs", "parrot").stdout
    assert "was cut short while it was in use; trying again" in log and "Traceback" not in log
