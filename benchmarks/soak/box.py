"""The install that is soaked: one data folder, and the daemons that have it in turn."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import Any

import httpx
from docker import APIClient
from docker.errors import NotFound

from appliance.home import Home
from appliance.workers.docker.runtime import HOME_LABEL
from benchmarks.soak.findings import HANG_SECONDS, Finding, require, settle
from benchmarks.soak.processes import Process, families, processes

ROOT = Path(__file__).parents[2]


class Cut(Exception):
    """The soak ended the daemon during a call, which may or may not have taken effect."""


class Refused(Exception):
    """An error in a protocol's own form. Its message is the argument."""


@dataclass
class Life:
    process: subprocess.Popen[bytes]
    url: str = ""
    is_ending: bool = False


class Box:
    life: Life

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        """With DOCKER_HOST among the `variables`, workers are containers of that engine."""
        self.folder, self.home = folder, Home(folder / "home")
        self.output, self.scratch = folder / "daemon.log", folder / "tmp"
        self.scratch.mkdir()
        self.lives = 0
        self.key = ""  # the first daemon's, which every later one must take
        self._docker = APIClient(host, "auto", HANG_SECONDS) if (host := variables.get("DOCKER_HOST")) else None
        own = {"MOEBOX_HOME": self.home.path, "HOME": folder, "TMPDIR": self.scratch, "PYTHONPATH": ROOT}
        self._environment = {"PATH": os.environ["PATH"], **{name: str(path) for name, path in own.items()}, **variables}
        self._is_up = threading.Event()
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # a session would hide a key that is lost
        limits = httpx.Limits(keepalive_expiry=1)
        self._http = httpx.Client(trust_env=False, timeout=HANG_SECONDS, cookies=no_cookies, limits=limits)

    def launch(self) -> None:
        self.home.address_file.unlink(missing_ok=True)
        runtime = "docker" if self._docker else "process"
        command = [sys.executable, "-m", "appliance", "up", "--port", "0", "--runtime", runtime]
        with self.output.open("ab") as output:
            started = subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=output, stderr=output)
        self.life, self.lives = Life(started), self.lives + 1

    def wait_until_up(self) -> None:
        def complaints() -> Iterator[str]:
            require(self.life.process.poll() is None, f"the daemon did not start: see {self.output}")
            if not self.home.address_file.exists():
                yield "the daemon never came up"

        settle(complaints)
        self.life.url = self.home.address_file.read_text().strip()
        self.key = self.key or self.home.key_file.read_text().strip()
        self._is_up.set()

    def end(self, number: signal.Signals) -> None:
        require(self.life.process.poll() is None, f"the daemon ended by itself: see {self.output}")
        self._is_up.clear()
        self.life.is_ending = True
        self.life.process.send_signal(number)
        status = self.life.process.wait(HANG_SECONDS)
        require(number == signal.SIGKILL or not status, f"after {number.name}, the daemon's status was {status}")

    def close(self) -> None:
        """Whatever state a run has left it in."""
        self._http.close()
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        for container in self.containers():
            assert self._docker
            self._docker.remove_container(container, force=True)

    @contextlib.contextmanager
    def open(self, method: str, path: str, key: str | None = None, **options: Any) -> Iterator[httpx.Response]:
        """Waits for a daemon. While that one is being ended, a failure in the block becomes a Cut."""
        require(self._is_up.wait(HANG_SECONDS), "there is no daemon")
        if (life := self.life).is_ending or not life.url:
            raise Cut
        options.setdefault("headers", {"Authorization": f"Bearer {key or self.key}"})
        try:
            with self._http.stream(method, life.url + path, **options) as response:
                yield response
        except httpx.TransportError as error:
            if life.is_ending:
                raise Cut from error
            if isinstance(error, httpx.TimeoutException) and "timeout" in options:
                raise TimeoutError from error
            raise Finding(f"{method} {path} met {error!r}") from error
        except Refused as refusal:
            if life.is_ending:
                raise Cut from refusal
            raise

    def call(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self.open(method, path, **options) as response:
            response.read()
        require(response.is_success, f"{method} {path} got {response.status_code}: {response.text:.400}")
        return response

    def api(self, method: str, path: str, body: object = None) -> Any:
        response = self.call(method, f"/api/v1{path}", json=body)
        return response.json() if response.content else None

    def containers(self) -> list[str]:
        """Running or not."""
        label = {"label": f"{HOME_LABEL}={self.home.path}"}
        return [each["Id"] for each in self._docker.containers(all=True, filters=label)] if self._docker else []

    def container_pids(self) -> list[int]:
        pids = []
        for container in self.containers():
            assert self._docker
            with contextlib.suppress(NotFound):
                pids.append(self._docker.inspect_container(container)["State"]["Pid"])
        return pids

    def processes(self) -> list[Process]:
        """All that any of its daemons has started. An orphan is known by the working folder that it inherited."""
        everyone = processes()
        heads = [each.pid for each in everyone if each.folder == str(self.folder)]
        return families({*heads, *self.container_pids()}, everyone)

    def workers(self) -> dict[str, int]:
        """The pid for each model that has one."""
        tended = families({self.life.process.pid, *self.container_pids()}, processes())
        return {name: each.pid for each in tended if (name := each.model())}
