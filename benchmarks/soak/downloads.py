"""One pull after another, from a slow and flaky hub. No byte that a job has shown as saved is asked for again."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from benchmarks.soak.box import Box, Cut
from benchmarks.soak.findings import HANG_SECONDS, Findings, require
from engine.units import MIB

REPO = "soak/download"
SIZE = 20 * MIB  # three pieces
SLOW = 0.75 * MIB  # a second, on each connection
T = TypeVar("T")


class Downloads:
    def __init__(self, box: Box, hub: Any, model: Path, findings: Findings, random: Random) -> None:
        self._box, self._hub, self._findings = box, hub, findings
        self._data = model.read_bytes()
        self._data += random.randbytes(SIZE - len(self._data))
        hub.repos[REPO] = {"download-F32.gguf": self._data}
        hub.fault = lambda _: random.choice(("drop", "drop", 429, 503, *[None] * 16))
        self._number = 0

    def act(self, is_over: threading.Event, random: Random) -> None:
        self._number += 1
        name = f"download-{self._number}"
        self._hub.seen.clear()
        _despite_cuts(lambda: self._box.api("POST", "/models", {"source": REPO, "name": name}))
        if self._follow(name, is_over, random):
            file = self._box.home.model_file(name)
            require(file.read_bytes() == self._data, f"{file} is not what the hub has")
            self._findings.count("downloads: whole and right")
        else:
            self._findings.count("downloads: cancelled")
        _despite_cuts(lambda: self._remove(name))

    def _follow(self, name: str, is_over: threading.Event, random: Random) -> bool:
        """False if the pull is to be cancelled."""
        shown: list[tuple[int, int]] = []  # the bytes that were saved, and how many requests the hub had by then
        lives, deadline = self._box.lives, time.monotonic() + HANG_SECONDS
        try:
            while job := _despite_cuts(lambda: self._job(name)):
                self._hub.bytes_a_second = 100 * SLOW if is_over.is_set() else SLOW
                if lives != self._box.lives:
                    lives, deadline = self._box.lives, time.monotonic() + HANG_SECONDS
                    self._findings.count("downloads: bytes kept through a daemon's end", shown[-1][0] if shown else 0)
                require(job["state"] != "failed" and time.monotonic() < deadline, f"the pull stands still: {job}")
                if job["stage"] == "downloading":
                    shown.append((job["progress"]["done_bytes"], len(self._hub.seen)))
                if (luck := random.random()) < 0.005:
                    return False
                if luck < 0.03 or job["state"] == "paused":
                    self._tell(job, "resume" if job["state"] == "paused" else "pause")
                time.sleep(0.4)
            return True
        finally:
            again = max((self._asked(since) - (SIZE - saved) for saved, since in shown), default=0)
            require(again <= 0, f"lost a download: the hub was asked again for {again} bytes of {name}")

    def _job(self, name: str) -> Any:
        """None once the model is in the library. A new daemon lists no job that is done."""
        for job in self._box.api("GET", "/jobs"):
            if job["model"] == name and job["state"] != "done":
                return job
        require(name in self._listed(), f"lost a download: {name} is neither a job nor a model")
        return None

    def _tell(self, job: Any, verb: str) -> None:
        """It may have ended meanwhile, or have another id under another daemon."""
        with contextlib.suppress(Cut), self._box.open("POST", f"/api/v1/jobs/{job['id']}/{verb}") as response:
            require(response.status_code in (200, 404, 409), f"{verb} got {response.read()!r}")
            self._findings.count(f"downloads: {verb}d", response.is_success)

    def _asked(self, since: int) -> int:
        """How many different bytes the hub was asked for, from that request on."""
        ranges = [each.range.removeprefix("bytes=").split("-") for each in self._hub.seen[since:] if each.range]
        total = reached = 0
        for start, end in sorted((int(first), int(last) + 1) for first, last in ranges):
            total, reached = total + max(0, end - max(start, reached)), max(reached, end)
        return total

    def _remove(self, name: str) -> None:
        with self._box.open("DELETE", f"/api/v1/models/{name}") as response:
            require(response.status_code in (204, 404), f"removing {name} got {response.read()!r}")

    def _listed(self) -> list[str]:
        return [model["name"] for model in self._box.api("GET", "/models")]


def _despite_cuts(call: Callable[[], T]) -> T:
    while True:
        with contextlib.suppress(Cut):
            return call()
