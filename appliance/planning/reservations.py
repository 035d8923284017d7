"""The memory that is reserved for each worker on this machine, so that no two plans count on the same memory.

A reservation is a file in the data folder, and stands for as long as its maker holds a lock on it. The kernel drops the
lock however that process ends, so none outlives a crash.
"""

import contextlib
import fcntl
import os
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError

from engine.planner.plan import HOST, Frozen, Plan
from engine.planner.planner import Promised
from engine.server.spec import PlanSummary
from engine.units import MIB


class Footprint(Frozen):
    name: str | None  # in the library
    file: Path
    mapped: int  # page cache, which looks free even while the worker reads it
    private: int
    gpus: dict[str, int]

    @classmethod
    def of(cls, name: str | None, file: Path, plan: Plan | PlanSummary) -> "Footprint":
        weights = (each for each in plan.allocations if each.device == HOST and each.purpose in ("weights", "experts"))
        mapped = 0 if plan.residence == "arenas" else sum(each.bytes for each in weights)
        gpus = {gpu.uuid: gpu.used_mib * MIB for gpu in plan.gpus}
        return cls(name=name, file=file.resolve(), mapped=mapped, private=plan.host_mib * MIB - mapped, gpus=gpus)


@dataclass(frozen=True)
class Reservations:
    """The reservations that stood at one moment, each with whether its worker has taken the memory."""

    entries: tuple[tuple[Footprint, bool], ...]

    @property
    def names(self) -> set[str]:
        return {entry.name for entry, _ in self.entries if entry.name}

    def against(self, file: Path, without: Collection[str], shares: Sequence[Footprint] = ()) -> Promised:
        """For a plan of this file, with the workers of these names gone, that leaves these shares to their models."""
        kept = [entry for entry, _ in self.entries if entry.name not in without]
        held = {entry.name: entry for entry in kept}
        given_up, mapped = self.given_up(), dict[Path, int]()  # workers that map one file share its pages
        private, gpus = given_up.host, Counter(given_up.gpus)
        for entry in kept:
            private += entry.private
            gpus.update(entry.gpus)
        for share in shares:
            own = held.get(share.name)
            private += max(0, share.private - (own.private if own else 0))
            gpus.update(Counter(share.gpus) - Counter(own.gpus if own else {}))
        for entry in (*kept, *shares):
            if entry.file != file.resolve():
                mapped[entry.file] = max(entry.mapped, mapped.get(entry.file, 0))
        return Promised(private + sum(mapped.values()), gpus)

    def given_up(self) -> Promised:
        """For a plan that replaces every worker."""
        private, gpus = 0, Counter[str]()
        for entry in (entry for entry, is_taken in self.entries if is_taken):
            private -= entry.private
            gpus.subtract(entry.gpus)
        return Promised(private, gpus)


class Reservation:
    def __init__(self, path: Path, locked: TextIO) -> None:
        self._path, self._locked = path, locked

    def mark_taken(self) -> None:
        """The worker has loaded, so what it allocates no longer looks free."""
        with contextlib.suppress(OSError):
            self._path = self._path.rename(self._path.with_suffix(".taken"))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # unlocked, it counts for nothing
            self._path.unlink()
        self._locked.close()


class ReservationFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this from reading the reservations to making one. Without the folder, there are none to read."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                for folder in (self._folder.parent, self._folder):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._folder, os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                for path in self._folder.iterdir():
                    if not _read_standing(path):
                        path.unlink()
            yield

    def make(self, name: str | None, file: Path, plan: Plan | PlanSummary) -> Reservation:
        """Raises OSError where the folder cannot be written."""
        path = self._folder / f"{secrets.token_hex(8)}.made"
        locked = path.open("x", encoding="utf-8")
        fcntl.flock(locked, fcntl.LOCK_EX)
        print(Footprint.of(name, file, plan).model_dump_json(), file=locked, flush=True)
        return Reservation(path, locked)

    def read(self) -> Reservations:
        found = ((_read_standing(path), path.suffix == ".taken") for path in self._folder.glob("*.*"))
        return Reservations(tuple((entry, is_taken) for entry, is_taken in found if entry))


def _read_standing(path: Path) -> Footprint | None:
    with contextlib.suppress(OSError, ValidationError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Footprint.model_validate_json(file.read())
    return None
