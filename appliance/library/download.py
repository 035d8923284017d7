"""Fetches files in ranges, so that no byte that has arrived is asked for twice."""

import hashlib
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import httpx

from appliance.library.job import Job
from engine.errors import MoeboxError
from engine.units import MIB, format_bytes

BACK_OFF_SECONDS: tuple[float, ...] = (0.5, 1, 2, 4, 8)  # between tries that bring nothing
MAX_WAIT_SECONDS = 300
STALL_SECONDS = 30
PULL_AGAIN = "pull again to resume"


@dataclass(frozen=True)
class RemoteFile:
    path: str  # within its repo, as the hub spells it
    size: int
    sha256: str | None  # hubs give none for small text files
    url: str
    headers: Mapping[str, str] = field(repr=False)  # httpx drops Authorization on a redirect to another host
    refusal: Callable[[int, Mapping[str, str]], MoeboxError]  # explains an error status and its headers


class Transient(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class Retries:
    def __init__(self, what: str, job: Job) -> None:
        self._what, self._job, self._failures = what, job, 0

    def progressed(self) -> None:
        self._failures = 0

    def wait_after(self, failure: Transient) -> None:
        self._job.check()
        if self._failures == len(BACK_OFF_SECONDS):
            raise MoeboxError(
                f"cannot fetch {self._what} after {self._failures + 1} tries ({failure})",
                f"check the network, HTTPS_PROXY and HF_ENDPOINT, and {PULL_AGAIN}",
            ) from failure
        self._job.sleep(min(max(BACK_OFF_SECONDS[self._failures], failure.wait), MAX_WAIT_SECONDS))
        self._failures += 1


def raise_if_transient(status: int, headers: Mapping[str, str]) -> None:
    if status in (408, 429) or status >= 500:
        asked = re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", ""))
        asked = asked or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
        raise Transient(f"HTTP {status}", int(asked[1]) if asked else 0)


def stall_seconds() -> float:
    text = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")
    return int(text) if text.isdecimal() and int(text) else STALL_SECONDS


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise MoeboxError(
            f"the model needs {format_bytes(needed)} more in {folder}, and {format_bytes(free)} is free",
            "free some space, or set MOEBOX_HOME to a folder on a larger disk",
        )


class Downloader:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._http = httpx.Client(follow_redirects=True, timeout=stall_seconds())

    def close(self) -> None:
        self._http.close()

    def read(self, file: RemoteFile, offset: int, length: int) -> bytes:
        return b"".join(self._range(file, offset, offset + length))

    def save(self, files: Sequence[RemoteFile], folder: Path, spare_bytes: int = 0) -> None:
        """Leaves the files under `folder`, each with its real name only once it is whole and verified."""
        targets = [_target(folder, file) for file in files]
        missing = [(file, target) for file, target in zip(files, targets, strict=True) if not target.exists()]
        left = sum(file.size - _saved_bytes(file, target) for file, target in missing)
        require_space(next(filter(Path.exists, (folder, *folder.parents))), left + spare_bytes)
        total = sum(file.size for file in files)
        done = total - sum(file.size for file, _ in missing)
        for file, target in missing:
            self._save_one(file, target, done, total)
            done += file.size

    def _save_one(self, file: RemoteFile, target: Path, done: int, total: int) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(2):  # saved bytes can be wrong after a power cut, so a mismatch earns one fresh try
            start = _saved_bytes(file, target)
            with _part(target).open("ab") as part:
                part.truncate(start)
                self._job.report("downloading", done + start, total)
                for data in self._range(file, start, file.size):
                    part.write(data)
                    start += len(data)
                    self._job.report("downloading", done + start, total)
                part.flush()
                os.fsync(part.fileno())
            if file.sha256 is None or self._sha256(_part(target), file.size) == file.sha256:
                _part(target).replace(target)
                return
            _part(target).unlink()
        raise MoeboxError(
            f"{file.path} arrived twice with another SHA-256 than the hub lists",
            "check the proxy or mirror, if there is one, and pull again",
        )

    def _sha256(self, path: Path, size: int) -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while data := file.read(8 * MIB):
                digest.update(data)
                self._job.report("verifying", file.tell(), size)
        return digest.hexdigest()

    def _range(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        retries = Retries(file.path, self._job)
        while start < end:
            try:
                for data in self._request(file, start, end):
                    start += len(data)
                    retries.progressed()
                    yield data
            except Transient as failure:
                retries.wait_after(failure)

    def _request(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        headers = {**file.headers, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            with self._http.stream("GET", file.url, headers=headers) as response:
                position = _first_byte(file, response, start)
                line = response.extensions["network_stream"].get_extra_info("socket")
                with self._job.woken_by(lambda: line.shutdown(socket.SHUT_RDWR)):
                    for data in response.iter_bytes():
                        if wanted := data[max(start - position, 0) : end - position]:
                            yield wanted
                        position += len(data)
                        if position >= end:
                            return
        except httpx.RequestError as error:
            raise Transient(str(error) or type(error).__name__) from error
        raise Transient("the reply ended early")


def _first_byte(file: RemoteFile, response: httpx.Response, start: int) -> int:
    """Where in the file a response begins. A server may ignore Range, and send it all."""
    raise_if_transient(response.status_code, response.headers)
    if response.status_code == 200:
        length = response.headers.get("Content-Length")
        if length not in (None, str(file.size)) and "Content-Encoding" not in response.headers:
            raise Transient(f"the server sent {length} bytes for a file of {file.size}")
        return 0
    if response.status_code != 206:
        raise file.refusal(response.status_code, response.headers)
    sent = re.match(r"bytes (\d{1,19})-", response.headers.get("Content-Range", ""))
    if not sent or int(sent[1]) > start:
        raise Transient("the server sent another range than was asked for")
    return int(sent[1])


def _target(folder: Path, file: RemoteFile) -> Path:
    path = PurePosixPath(file.path)
    if path.is_absolute() or ".." in path.parts or not path.parts or not file.path.isprintable():
        raise MoeboxError(f"the hub lists a file named {file.path!r:.200}, outside its repo", "do not use this repo")
    return folder / path


def _part(target: Path) -> Path:
    return target.with_name(f"{target.name}.part")


def _saved_bytes(file: RemoteFile, target: Path) -> int:
    return min(_part(target).stat().st_size, file.size) if _part(target).exists() else 0
