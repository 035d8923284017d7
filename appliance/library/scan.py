"""Finds the models in existing folders, and lists them where they are. Nothing is written to those folders."""

import contextlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from appliance.errors import as_moebox_error
from appliance.home import Home, read_line, write_line
from appliance.library.fetch import in_place
from appliance.library.names import as_name, default_name
from appliance.library.refs import Ref, full_path, parse_ref, trimmed
from appliance.library.views import FolderView, ScanView, Skipped
from appliance.store import Store, StoredModel
from appliance.views import Failure
from engine.errors import MoeboxError, escaped, has_controls
from engine.modelfile.checkpoints import is_checkpoint
from engine.modelfile.kinds import Companion
from engine.modelfile.model import open_model
from engine.modelfile.shards import first_shard, named_shards

FOLDERS = "MOEBOX_LIBRARY"
SEEN_FILE = "scanned.json"  # a file that is in it, and not in the library, was removed on purpose
MAX_ENTRIES = 200_000
MOUNT = "check that it is mounted and readable; under Docker, name it to the installer"

_CACHED = re.compile(r"/models--(?:[^/]+?--)?([^/]+)/snapshots/")  # Hugging Face's cache names folders by commit

log = logging.getLogger(__name__)


class Scanner:
    def __init__(self, home: Home, store: Store, adopt: Callable[[StoredModel, list[str]], StoredModel]) -> None:
        """`adopt` adds a model under one of these names, or one like them."""
        self._home, self._store, self._adopt = home, store, adopt
        self._lock = threading.Lock()
        self._views: dict[Path, FolderView] = {}
        self._queue: list[tuple[Path, bool]] = []  # the first is being scanned
        self._closed = False

    def close(self) -> None:
        self._closed = True

    def view(self) -> ScanView:
        names = {model.name for model in self._store.models()}
        with self._lock:
            folders = [
                each.model_copy(update={"models": tuple(name for name in each.models if name in names)})
                for each in self._views.values()
            ]
            return ScanView(state="scanning" if self._queue else "done", folders=tuple(folders))

    def start(self, folder: str | None) -> None:
        """A folder that is named gives back the models that were removed, too."""
        if folder is not None and not (folder.startswith("/") and parse_ref(folder).is_local):
            raise MoeboxError(f"{folder!r:.200} is not a folder's full path", "give one that starts with /")
        own = [full_path(trimmed(text)) for text in os.environ.get(FOLDERS, "").split(os.pathsep) if text.strip()]
        with self._lock:
            was_idle = not self._queue
            # A named folder that gave nothing was a slip, and has been reported.
            self._views = {
                path: view for path, view in self._views.items() if path in own or view.models or not was_idle
            }
            for path in [full_path(folder)] if folder else own:
                self._views.setdefault(path, FolderView(path=escaped(str(path))))
                if (task := (path, folder is not None)) not in self._queue[1:]:
                    self._queue.append(task)
            if was_idle and self._queue:
                threading.Thread(target=self._work, name="scan", daemon=True).start()

    def _work(self) -> None:
        while not self._closed:
            folder, is_named = self._queue[0]
            view = FolderView(path=escaped(str(folder)))
            try:
                view = view.model_copy(update=self._scan(folder, is_named))
            except Exception as error:
                view = FolderView(
                    path=view.path, failure=Failure.of(as_moebox_error(error, f"the scan of {view.path}"))
                )
            for failure in filter(None, (view.failure, *(each.failure for each in view.skipped))):
                log.warning("the scan left something out: %s: %s", failure.cause, failure.remedy)
            with self._lock:
                self._views[folder] = view
                del self._queue[0]
                if not self._queue:
                    return

    def _scan(self, folder: Path, is_named: bool) -> dict[str, object]:
        stored, seen = self._store.models(), self._seen()
        listed = {os.path.realpath(model.path): model for model in stored}
        names: list[str] = []
        faults: dict[Path, MoeboxError] = {}
        for path in _walk(folder, self._home, faults):
            if self._closed:
                break
            real = os.path.realpath(path)
            try:
                if known := listed.get(real):
                    names.append(self._refreshed(known).name)
                elif is_named or real not in seen:
                    model = _read(path)
                    listed[real] = self._adopt(model, _name_candidates(path))
                    names.append(listed[real].name)
                seen.add(real)
            except Companion:
                pass
            except MoeboxError as error:
                faults[path] = MoeboxError(error.cause, error.remedy)  # its traceback would keep the whole header
        write_line(self._home.path / SEEN_FILE, json.dumps(sorted(seen)))
        for model in stored:
            if model.path.is_relative_to(folder) and not os.path.exists(model.path):  # noqa: PTH110 (never raises)
                remedy = f"put it back, or remove {model.name} from the library"
                faults[model.path] = MoeboxError(f"{model.path} has gone", remedy)
        skipped = [Skipped(path=escaped(str(path)), failure=Failure.of(error)) for path, error in faults.items()]
        return {"models": tuple(dict.fromkeys(names)), "skipped": tuple(skipped)}

    def _refreshed(self, model: StoredModel) -> StoredModel:
        """Headers are read again only where the size has changed."""
        with contextlib.suppress(OSError):
            if sum(path.stat().st_size for path in named_shards(model.path)) == model.size_bytes:
                return model
        self._store.add_model(fresh := in_place(model.name, parse_ref(model.source), open_model(model.path)))
        return fresh

    def _seen(self) -> set[str]:
        with contextlib.suppress(ValueError, TypeError):
            return set(json.loads(read_line(self._home.path / SEEN_FILE) or "[]"))
        return set()


def _read(path: Path) -> StoredModel:
    if has_controls(str(path)):
        raise MoeboxError(f"{path} has characters in its path that are not text", "rename it")
    return in_place("", Ref(str(path)), open_model(path))


def _name_candidates(path: Path) -> list[str]:
    name, cached = default_name(Ref(str(path))), _CACHED.search(str(path))
    longer = as_name(f"{cached[1] if cached else path.parent.name}-{name}")
    return [longer] if name.lower().startswith(("model", "ggml-model")) else [name, longer]


def _walk(top: Path, home: Home, faults: dict[Path, MoeboxError]) -> Iterator[Path]:
    """One file of each thing that may be a model. Links are followed, but not twice to one folder."""
    if not _names(top):
        raise MoeboxError(f"{top} is empty", MOUNT)
    pending, visited, entries = [top], set(map(os.path.realpath, (home.path, home.downloads))), 0
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in visited and folder != top:
            continue
        visited.add(real)
        try:
            names = _names(folder)
        except MoeboxError as error:
            faults[folder] = error
            continue
        if (entries := entries + len(names)) > MAX_ENTRIES:
            cause = f"the scan of {top} stopped after {MAX_ENTRIES:,} files"
            faults[top] = MoeboxError(cause, "name the folders that hold the models")
            return
        paths = [folder / name for name in names if not name.startswith(".")]
        folders = set(filter(os.path.isdir, paths))
        pending += sorted(folders, reverse=True)
        firsts: dict[Path, Path] = {}
        for path in paths:
            if path.suffix.lower() == ".gguf" and path not in folders:
                firsts.setdefault(first_shard(path), path)
        yield from firsts.values()
        if is_checkpoint(names) and not firsts:
            cause = f"{folder} is a checkpoint, which cannot run in place"
            faults[folder] = MoeboxError(cause, "pull its path, to convert a copy of it")


def _names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise MoeboxError(f"cannot read the folder {folder} ({error.strerror})", MOUNT) from error
