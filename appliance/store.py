"""What the user asked for, in SQLite: the models, their settings, whether they should run, and unfinished pulls."""

import sqlite3
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.errors import MoeboxError
from engine.settings import Settings

# A store's version is the number of these that it has been through. Add to the end, and never edit one.
MIGRATIONS = (
    """
    CREATE TABLE models (
        name TEXT PRIMARY KEY,
        source TEXT NOT NULL,
        path TEXT NOT NULL,
        size_bytes INTEGER NOT NULL,
        architecture TEXT NOT NULL,
        settings TEXT NOT NULL,
        should_run INTEGER NOT NULL
    );
    CREATE TABLE pulls (name TEXT PRIMARY KEY, source TEXT NOT NULL);
    """,
)
NEWER_STORE = "upgrade Moebox, or set MOEBOX_HOME to another folder"
RESTORE = "check its permissions, or restore it from a backup"


@dataclass(frozen=True)
class StoredModel:
    name: str
    source: str  # a REF
    path: Path
    size_bytes: int
    architecture: str
    settings: Settings = field(default_factory=Settings)
    should_run: bool = False


class Store:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock = threading.Lock()
        try:
            if not file.exists():
                file.touch(mode=0o600)
            self._db = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
            # A journal that is kept needs no new space, so a model can be stopped and removed on a full disk.
            self._db.execute("PRAGMA journal_mode = PERSIST")
            self._migrate()
        except (OSError, sqlite3.Error) as error:
            raise MoeboxError(f"cannot open the store {file} ({error})", RESTORE) from error

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def models(self) -> list[StoredModel]:
        rows = self._run(
            "SELECT name, source, path, size_bytes, architecture, settings, should_run FROM models ORDER BY name"
        )
        # Paths are kept relative to the store where they can be, so that the data folder may be moved.
        folder = self._file.parent
        return [
            StoredModel(name, source, folder / path, size, architecture, self._settings(name, text), bool(run))
            for name, source, path, size, architecture, text, run in rows
        ]

    def add_model(self, model: StoredModel) -> None:
        """A model that is pulled again keeps its settings, and whether it should run."""
        folder = self._file.parent
        path = model.path.relative_to(folder) if model.path.is_relative_to(folder) else model.path
        settings = model.settings.model_dump_json(exclude_none=True)
        values = (model.name, model.source, str(path), model.size_bytes, model.architecture, settings, model.should_run)
        self._run(
            "INSERT INTO models VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET source = excluded.source,"
            " path = excluded.path, size_bytes = excluded.size_bytes, architecture = excluded.architecture",
            *values,
        )

    def remove_model(self, name: str) -> None:
        self._run("DELETE FROM models WHERE name = ?", name)

    def set_settings(self, name: str, settings: Settings) -> None:
        self._run("UPDATE models SET settings = ? WHERE name = ?", settings.model_dump_json(exclude_none=True), name)

    def set_should_run(self, name: str, should_run: bool) -> None:
        self._run("UPDATE models SET should_run = ? WHERE name = ?", should_run, name)

    def pulls(self) -> dict[str, str]:
        """The source of each unfinished pull, by name."""
        return dict(self._run("SELECT name, source FROM pulls"))

    def add_pull(self, name: str, source: str) -> None:
        self._run("INSERT OR REPLACE INTO pulls VALUES (?, ?)", name, source)

    def remove_pull(self, name: str) -> None:
        self._run("DELETE FROM pulls WHERE name = ?", name)

    def _settings(self, name: str, text: str) -> Settings:
        try:
            return Settings.model_validate_json(text)
        except ValidationError as error:  # a new setting needs no migration, so the version does not tell
            raise MoeboxError(
                f"the store {self._file} holds settings of {name} that this Moebox cannot read ({text:.200})",
                NEWER_STORE,
            ) from error

    def _migrate(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            self._db.close()
            raise MoeboxError(
                f"the store {self._file} has version {version}, and this Moebox reads up to {len(MIGRATIONS)}",
                NEWER_STORE,
            )
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise MoeboxError(
                f"cannot use the store {self._file} ({error})", "check the disk's free space and the permissions"
            ) from error
        except sqlite3.DatabaseError as error:
            raise MoeboxError(f"cannot read the store {self._file} ({error})", RESTORE) from error
