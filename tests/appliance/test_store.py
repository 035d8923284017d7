import contextlib
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from appliance import store_file
from appliance.cli.local import find_stored
from appliance.migrations import MIGRATIONS
from appliance.services.keys import KeyService
from appliance.store import Store, StoredModel
from appliance.store_file import reserve_journal
from engine.errors import MoeboxError
from engine.modelfile.metadata import MAX_TEXT_BYTES
from engine.settings import Settings
from tests.support.daemon import call_cli, environment
from tests.support.disks import snapshot

VERSION_1 = Path(__file__).parents[1] / "fixtures/stores/version-1.db"


def test_a_moved_store_is_migrated_and_keeps_its_models(tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    settings = Settings(context=64, chat_template="'); DROP TABLE models; --")
    with contextlib.closing(Store(old / "db")) as store:
        store.add_model(StoredModel("a/b:c", "a/b:F16", old / "m.gguf", 7, "llama", settings, True))
    old.rename(new)
    monkeypatch.setattr(store_file, "MIGRATIONS", (*MIGRATIONS, "UPDATE models SET size_bytes = size_bytes + 1;"))
    for _ in range(2):
        with contextlib.closing(Store(new / "db")) as store:
            assert store.models() == [StoredModel("a/b:c", "a/b:F16", new / "m.gguf", 8, "llama", settings, True)]


# A later Moebox, which is killed at the end of its script.
LATER = "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.executescript(sys.argv[2]); os._exit(0)"
SPILL = "PRAGMA cache_size = 1; BEGIN; INSERT INTO pulls VALUES ('big', zeroblob(1000000));"


@pytest.mark.parametrize(
    ("script", "beside"),
    [
        ("PRAGMA user_version = 99;", set()),
        (f"PRAGMA user_version = 99; {SPILL}", {"moebox.db-journal"}),
        ("PRAGMA journal_mode = WAL; PRAGMA user_version = 99;", {"moebox.db-wal", "moebox.db-shm"}),
    ],
    ids=["closed", "with a hot journal", "with its version in a write-ahead log"],
)
def test_a_newer_store_is_refused_with_its_whole_folder_untouched(tmp_path, script, beside):
    Store(file := tmp_path / "moebox.db").close()
    subprocess.run([sys.executable, "-c", LATER, file, script], check=True)
    assert {path.name for path in tmp_path.iterdir()} == {file.name, *beside}
    before = snapshot(tmp_path)
    for command in (("up", "--port", 0), ("serve", "a-name")):
        done = call_cli(environment(tmp_path), *command)
        assert done.returncode == 2 and re.search(r"version 99.*upgrade Moebox", done.stderr)
    assert snapshot(tmp_path) == before


def test_a_change_that_a_kill_cut_off_is_rolled_back(tmp_path):
    with contextlib.closing(Store(file := tmp_path / "db")) as store:
        store.add_pull("kept", "org/kept")
    reserve_journal(file)
    subprocess.run([sys.executable, "-c", LATER, file, f"PRAGMA journal_mode = PERSIST; {SPILL}"], check=True)
    assert file.stat().st_size > 500_000
    with contextlib.closing(Store(file)) as store:
        assert store.pulls() == {"kept": "org/kept"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: b"not a database" * 100,
        lambda whole: whole[:40],
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:4096].ljust(len(whole), b"x"),
        lambda whole: whole[:-4096].ljust(len(whole), b"\0"),
        lambda whole: whole[:60] + bytes(4) + whole[64:],
        lambda whole: whole[:47] + b"x" + whole[48:],
    ],
    ids=["emptied", "text", "cut header", "cut in half", "written over", "a lost page", "another program's", "format"],
)
def test_a_damaged_store_is_explained_and_left_as_it_is(tmp_path, damage):
    Store(file := tmp_path / "db").close()
    file.write_bytes(damage(file.read_bytes()))
    before = snapshot(tmp_path)
    with pytest.raises(MoeboxError, match=r"is damaged .*restore it from a backup"):
        Store(file)
    assert snapshot(tmp_path) == before


def test_a_value_that_is_no_longer_text_is_damage(home, store):
    store.add_model(StoredModel("m", "a/b:F16", home.model_file("m"), 7, "llama"))
    store.run("UPDATE models SET source = CAST(x'ff' AS TEXT)")
    with pytest.raises(MoeboxError, match="is damaged"):
        store.models()


def test_a_store_that_another_program_has_locked_is_not_called_damaged(home, store):
    store.run("PRAGMA busy_timeout = 0")
    with contextlib.closing(sqlite3.connect(home.store_file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(MoeboxError, match="another program has locked"):
            store.models()
    assert store.models() == []


def test_a_setting_of_a_newer_moebox_is_explained(home, store):
    store.add_model(StoredModel("m", "a/b:F16", home.model_file("m"), 7, "llama"))
    with contextlib.closing(sqlite3.connect(home.store_file, isolation_level=None)) as db:
        db.execute("UPDATE models SET settings = ?", ['{"warp": 9}'])
    with pytest.raises(MoeboxError, match=r"warp.*upgrade Moebox"):
        store.models()


def dump(file):
    with contextlib.closing(sqlite3.connect(file)) as db:
        return [db.execute("PRAGMA user_version").fetchone(), *db.iterdump()]


def test_the_longest_model_is_stopped_and_removed_within_the_reserved_journal(home, store):
    def sizes():
        return {file.name: file.stat().st_size for file in home.path.glob("moebox.db*")}

    reserve_journal(home.store_file)
    settings = Settings(chat_template="x" * MAX_TEXT_BYTES)
    store.add_model(StoredModel("m", "a/b:F16", home.model_file("m"), 7, "llama", settings, should_run=True))
    before = sizes()
    store.set_should_run("m", False)
    store.remove_model("m")
    assert sizes() == before


def test_the_first_versions_store_opens_whole_and_is_backed_up(home):
    shutil.copy(VERSION_1, home.store_file)
    with contextlib.closing(Store(home.store_file)) as store, contextlib.closing(KeyService(home, store)) as keys:
        granite, big = store.models()
        assert store.pulls() == {"half": "org/half:Q4_K_M"}
        assert [key.name for key in keys.all()] == ["admin"]
    assert granite == StoredModel(
        "granite",
        "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0",
        home.path / "models/granite-0123456789ab.gguf",
        1422239776,
        "granitemoe",
        Settings(context=4096, vram_limit="16GiB", chat_template="{{ messages[0].content }}\n'好'"),
        should_run=True,
    )
    shard = "/srv/models/big-00001-of-00002.gguf"
    assert big == StoredModel("org/模型:q4", shard, Path(shard), 404430186592, "deepseek2")
    backup = home.path / "moebox.db.v1"
    assert dump(backup) == dump(shutil.copy(VERSION_1, home.path / "original"))
    assert backup.stat().st_mode & 0o777 == 0o600


def test_a_command_without_the_daemon_reads_an_older_store_and_leaves_it_so(home, monkeypatch):
    shutil.copy(VERSION_1, home.store_file)
    monkeypatch.setenv("MOEBOX_HOME", str(home.path))
    before = snapshot(home.path)
    assert find_stored("granite").settings.context == 4096
    with contextlib.closing(Store(home.store_file, read_only=True)) as store, pytest.raises(MoeboxError):
        store.remove_model("granite")
    assert snapshot(home.path) == before


def test_a_migration_that_fails_or_cannot_be_backed_up_changes_nothing(tmp_path, monkeypatch):
    file = shutil.copy(VERSION_1, tmp_path / "db")
    before = dump(file)
    with monkeypatch.context() as patch, pytest.raises(MoeboxError, match=r"no such table.*keep the store as it is"):
        patch.setattr(store_file, "MIGRATIONS", (*MIGRATIONS, "DROP TABLE pulls; DROP TABLE nothing_at_all;"))
        Store(file)
    (tmp_path / "db.v1.new").mkdir()
    with pytest.raises(MoeboxError, match="cannot back up"):
        Store(file)
    assert dump(file) == before


@pytest.mark.parametrize("deed", ["replaced", "deleted"])
def test_a_store_that_is_taken_from_under_the_daemon_is_named_as_such(tmp_path, deed):
    file = tmp_path / "moebox.db"
    with contextlib.closing(Store(file)) as store:
        store.add_pull("before", "org/before")
        shutil.copyfile(file, tmp_path / "backup").replace(file) if deed == "replaced" else file.unlink()
        with pytest.raises(MoeboxError, match=r"was replaced, moved or deleted .*: restart the daemon") as raised:
            store.add_pull("after", "org/after")
    assert "space" not in str(raised.value)
