"""Parallel ranges, and all that a download must outlive."""

import hashlib
import shutil
import threading
from types import SimpleNamespace

import pytest

from appliance.errors import Conflict, DiskFault
from appliance.library import download, partial, pulls
from appliance.library.refs import parse_ref
from appliance.library.unfinished import unfinished
from tests.support import needs
from tests.support.daemon import wait_for

FILE = "tiny-Q8_0.gguf"
HEADER = None
PIECES = 4


@pytest.fixture
def pieces(monkeypatch):
    monkeypatch.setattr(partial, "LEAST_PIECE_BYTES", 1)
    monkeypatch.setattr(partial, "PIECES", PIECES)


@pytest.fixture
def halfway(library, hub, weights, pieces):
    """A job with two of its pieces whole, and the other two stalled at half."""
    hub.fault = lambda first: "stall" if first >= len(weights) // 2 else None
    job = library.pulls.pull(parse_ref("org/tiny"), None)
    wait_for(lambda: library.pulls.job(job.id).progress.done_bytes == len(weights) * 3 // 4)
    hub.fault = lambda first: None
    hub.seen.clear()
    return library.pulls.job(job.id)


def ended(library):
    wait_for(lambda: all(job.state != "running" for job in library.pulls.jobs()))
    return library.pulls.jobs()[-1]


def pulled(store):
    (model,) = store.models()
    return model.path.read_bytes()


def test_pieces_are_fetched_at_once(pull, hub, store, weights, pieces):
    together = threading.Barrier(PIECES, timeout=60)
    hub.faults, hub.fault = [HEADER], lambda first: together.wait() and None
    assert pull("org/tiny").state == "done" and not together.broken
    assert pulled(store) == weights and len(hub.ranges(FILE)) == 1 + PIECES


def test_a_server_without_ranges_is_read_in_one_pass(pull, hub, store, weights, pieces, monkeypatch):
    monkeypatch.setattr(download, "CONNECTIONS", 1)
    hub.fault = lambda first: "ignore range"
    assert pull("org/tiny").state == "done" and pulled(store) == weights
    assert hub.ranges(FILE)[2:] == [f"bytes=0-{len(weights) - 1}"]


def test_pieces_survive_a_mix_of_faults(pull, hub, store, weights, pieces):
    hub.faults = [HEADER, "drop", 429, "drop", "corrupt", 503, "drop", "page", "drop", "ignore range", "drop"]
    assert pull("org/tiny").state == "done" and pulled(store) == weights


def test_a_paused_pull_stays_paused_over_a_restart_and_asks_only_for_the_rest(
    halfway, library, restart, hub, store, weights
):
    paused = library.pulls.pause(halfway.id)
    assert (paused.state, paused.progress, paused.source) == ("paused", halfway.progress, "org/tiny:Q8_0")
    with pytest.raises(Conflict, match="unfinished pull of org/tiny:Q8_0"):
        library.pulls.pull(parse_ref("org/other"), "tiny")
    library = restart()
    (job,) = library.pulls.jobs()
    assert (job.state, job.progress, hub.seen) == ("paused", halfway.progress, [])
    assert library.pulls.resume(job.id).id == job.id
    assert ended(library).state == "done" and pulled(store) == weights
    assert hub.asked_bytes() == len(weights) // 4
    for action in (library.pulls.pause, library.pulls.resume):
        with pytest.raises(Conflict, match="done"):
            action(job.id)


def test_a_paused_pull_can_be_cancelled(halfway, library, restart, home):
    library.pulls.pause(halfway.id)
    assert library.pulls.cancel(halfway.id).state == "cancelled"
    assert not restart().pulls.jobs() and not home.download_folder("tiny").exists()


def test_one_removal_takes_one_thing(halfway, library, pull, gguf_file):
    library.pulls.pause(halfway.id)
    assert pull(gguf_file, "org/tiny").state == "done"
    assert not library.pulls.discard("org/tiny")  # that is the model's name, before it is the pull's REF
    assert pull("org/tiny", "second").state == "done"
    with pytest.raises(Conflict, match="name one of second, tiny"):
        library.pulls.discard("org/tiny:Q8_0")
    assert library.pulls.job(halfway.id).state == "paused"


@pytest.mark.parametrize(("boot", "quarters"), [(None, 1), (b"another boot", 2)])
def test_after_a_reboot_only_flushed_pieces_are_trusted(
    halfway, restart, hub, store, weights, monkeypatch, boot, quarters
):
    if boot:
        monkeypatch.setattr(partial, "_boot", lambda: boot)
    assert ended(restart()).state == "done" and pulled(store) == weights
    assert hub.asked_bytes() == len(weights) * quarters // 4


@pytest.mark.parametrize("suffix", [".part", ".ledger"])
@pytest.mark.parametrize("damage", [b"", b"\xff" * 80, None])
def test_damage_to_what_was_saved_costs_only_time(halfway, library, home, store, weights, suffix, damage):
    library.pulls.pause(halfway.id)
    path = unfinished(home, "tiny").files / f"{FILE}{suffix}"
    path.unlink() if damage is None else path.write_bytes(damage)
    library.pulls.resume(halfway.id)
    assert ended(library).state == "done" and pulled(store) == weights


def test_the_revision_is_kept_though_the_repo_moves_on(halfway, restart, hub, store, weights):
    hub.repos["org/tiny"][FILE] = weights[:-1] + b"!"
    assert ended(restart()).state == "done" and pulled(store) == weights


@pytest.mark.parametrize("changed", [FILE, "README.md"])
def test_a_revision_that_has_gone_gives_way_to_the_newest_and_keeps_unchanged_files(
    halfway, restart, hub, store, weights, changed
):
    hub.repos["org/tiny"][changed] = weights[:-1] + b"!"
    hub.history.clear()
    job = ended(restart())
    assert job.state == "done" and "newest revision" in job.warnings[0]
    assert pulled(store) == hub.repos["org/tiny"][FILE]
    assert hub.ranges(FILE).count(f"bytes=0-{len(weights) // PIECES - 1}") == (changed == FILE)


def test_a_download_that_lost_its_hub_is_tried_again_later(library, hub, store, weights, monkeypatch):
    monkeypatch.setattr(pulls, "LATER_SECONDS", (0, 0))
    hub.faults = [HEADER, "drop", *[503] * 6]
    job = library.pulls.pull(parse_ref("org/tiny"), None)
    wait_for(lambda: library.pulls.job(job.id).state == "done")
    assert pulled(store) == weights


def test_a_later_try_needs_no_write_to_the_store(library, hub, store, weights, monkeypatch):
    """Or a disk that had turned read-only would end the tries that are to outlast it."""

    def refuse(*_):
        raise DiskFault("the disk is read-only", "mount it for writing")

    monkeypatch.setattr(pulls, "LATER_SECONDS", (0, 0))
    add_pull = store.add_pull
    monkeypatch.setattr(store, "add_pull", lambda *row: refuse() if store.pulls() else add_pull(*row))
    hub.faults = [HEADER, "drop", *[503] * 6]
    job = library.pulls.pull(parse_ref("org/tiny"), None)
    wait_for(lambda: library.pulls.job(job.id).state == "done")
    assert pulled(store) == weights


def test_a_later_try_that_falls_due_during_a_pause_does_not_undo_it(pull, library, hub, store, monkeypatch):
    stop = pulls.Pulls._stop

    def stop_as_it_falls_due(self, job_id, state):
        self._try_again(job := stop(self, job_id, state), 1)
        return job

    monkeypatch.setattr(pulls.Pulls, "_stop", stop_as_it_falls_due)
    hub.faults, hub.fault = [HEADER, "drop"], lambda first: 503
    job = pull("org/tiny")
    assert library.pulls.pause(job.id) == library.pulls.job(job.id)
    assert (library.pulls.job(job.id).state, store.pulls()) == ("paused", {})


def test_the_later_tries_are_bounded_too(library, restart, hub, store, weights, monkeypatch):
    monkeypatch.setattr(pulls, "LATER_SECONDS", (0, 0))
    hub.faults, hub.fault = [HEADER, "drop"], lambda first: 503
    library.pulls.pull(parse_ref("org/tiny"), None)
    wait_for(lambda: not store.pulls())
    assert ended(library).state == "failed"
    assert [(job.state, job.progress.done_bytes) for job in restart().pulls.jobs()] == [("paused", len(weights) // 2)]


def test_bytes_that_have_lost_their_ledger_are_not_trusted(tmp_path):
    (tmp_path / "m.gguf.part").write_bytes(bytes(100))
    assert partial.Partial(tmp_path / "m.gguf", 100).gaps() == [(0, 100)]


def test_a_failure_at_the_very_end_fetches_nothing_again(pull, library, hub, store, weights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "add_model", lambda model: 1 / 0)
        job = pull("org/tiny")
    hub.seen.clear()
    library.pulls.resume(job.id)
    assert ended(library).state == "done" and pulled(store) == weights and not hub.seen


def test_the_room_that_another_pull_needs_is_not_counted_twice(halfway, pull, weights, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=len(weights) + 1))
    assert "other pulls need" in pull("org/tiny", "second").failure.cause


@pytest.mark.slow
def test_a_real_download_is_paused_and_resumed(restart, home, monkeypatch):
    monkeypatch.undo()
    expected = (needs.checkpoint(needs.SMOLLM) / "model.safetensors").read_bytes()
    library = restart()
    job = library.pulls.pull(parse_ref(needs.SMOLLM), "smol")
    wait_for(
        lambda: library.pulls.job(job.id).progress.done_bytes > len(expected) // 20 or library.pulls.job(job.id).failure
    )
    assert library.pulls.pause(job.id).progress.done_bytes
    library = restart()
    job = library.pulls.resume(library.pulls.jobs()[0].id)
    wait_for(lambda: library.pulls.job(job.id).stage == "converting" or library.pulls.job(job.id).failure, 600)
    assert library.pulls.pause(job.id).failure is None
    with (unfinished(home, "smol").files / "model.safetensors").open("rb") as file:
        assert hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(expected).digest()
