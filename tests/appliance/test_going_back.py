"""What was revoked stays so when an earlier copy of the store is put back."""

import contextlib
import shutil
import sqlite3

import pytest

from appliance import store_file
from appliance.config.declaration import DeclaredKey
from appliance.key_rules import digest_of
from appliance.migrations import MIGRATIONS
from appliance.services.keys import KeyService
from appliance.store import Store
from engine.errors import MoeboxError
from tests.support.models import ROOT

NOW = len(MIGRATIONS)


@pytest.fixture
def keys_of(home, monkeypatch):
    """Opens the keys as a Moebox does that is so many migrations ahead."""

    @contextlib.contextmanager
    def keys_of(ahead):
        later = [f"CREATE TABLE later{step} (x);" for step in range(ahead)]
        monkeypatch.setattr(store_file, "MIGRATIONS", (*MIGRATIONS, *later))
        with contextlib.closing(Store(home.store_file)) as store, contextlib.closing(KeyService(home, store)) as keys:
            yield keys

    return keys_of


def accepted(file, *keys):
    """By 0.1.0, which reads the store and nothing else."""
    with contextlib.closing(sqlite3.connect(file)) as db:
        return [bool(db.execute("SELECT 1 FROM keys WHERE digest = ?", [digest_of(key)]).fetchone()) for key in keys]


def declared(name, key):
    return [DeclaredKey(name=name, key=key)]


def test_a_key_that_is_revoked_or_replaced_leaves_every_copy(home, keys_of):
    shutil.copy(ROOT / "tests/fixtures/stores/version-1.db", home.store_file)
    with keys_of(0) as keys:
        kept, lost = keys.create("kept").key, keys.create("lost").key
        keys.declare(declared("replaced", "the first") + declared("dropped", "the second"), [])
    with keys_of(1):
        pass
    with keys_of(2) as keys:
        keys.revoke("lost")
        keys.declare(declared("replaced", "the third"), ["dropped"])
    for version in (NOW, NOW + 1):
        found = accepted(f"{home.store_file}.v{version}", kept, lost, "the first", "the second")
        assert found == [True, False, False, False]


def test_a_backup_brings_no_key_back_and_a_config_file_can(home, keys_of, tmp_path):
    with keys_of(0) as keys:
        keys.declare(declared("laptop", "a key"), [])
        shutil.copy(home.store_file, tmp_path / "backup")
        keys.revoke("laptop")
    shutil.copy(tmp_path / "backup", home.store_file)
    with keys_of(0) as keys:
        assert keys.identify("a key") is None
        keys.declare(declared("laptop", "a key"), [])
    with keys_of(0) as keys:
        assert keys.identify("a key").name == "laptop"


def test_what_was_revoked_after_going_back_leaves_the_later_copies(home, keys_of):
    with keys_of(0) as keys:
        kept, lost = keys.create("kept").key, keys.create("lost").key
    for ahead in (1, 2):
        with keys_of(ahead):
            pass
    shutil.copy(f"{home.store_file}.v{NOW}", home.store_file)
    with contextlib.closing(sqlite3.connect(home.store_file, isolation_level=None)) as db:
        db.execute("DELETE FROM keys WHERE name = 'lost'")  # as 0.1.0 revokes
    with keys_of(2):
        assert accepted(f"{home.store_file}.v{NOW + 1}", kept, lost) == [True, False]


def test_a_copy_that_cannot_be_changed_is_named_and_holds_up_nothing(home, keys_of):
    with keys_of(0) as keys:
        lost = keys.create("lost").key
    (home.path / "moebox.db.v1").write_text("damaged" * 100)
    with keys_of(1) as keys:
        with pytest.raises(MoeboxError, match=r"is revoked, but .*delete .*moebox\.db\.v1"):
            keys.revoke("lost")
        assert keys.identify(lost) is None
    assert accepted(f"{home.store_file}.v{NOW}", lost) == [False]
    with keys_of(1) as keys:
        assert keys.identify(lost) is None
