"""A machine of its own for compose/install.sh: a home folder, a port, and no Docker engine but the one it is given."""

import contextlib
import functools
import http.server
import json
import os
import secrets
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.support.serving import free_port

ROOT = Path(__file__).parents[2]
PACKAGES = ("appliance", "engine", "profiles", "webui")
INSTALLER = ROOT / "compose/install.sh"
# What a shell, YAML, Compose and Docker's mount options each give a meaning to.
ODD_NAME = """it's "my" $HOME, #1 `x` \\ 模型"""


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def refused(done):
    assert done.returncode == 2, done.stdout + done.stderr[-3000:]
    return done.stderr


@dataclass
class Host:
    folder: Path
    engine: object = None
    name: str = field(default_factory=lambda: f"moebox-{secrets.token_hex(3)}")
    port: int = field(default_factory=free_port)

    @property
    def data(self):
        return self.folder / f"data {ODD_NAME}"

    @property
    def bin(self):
        return self.folder / "bin"

    @property
    def key(self):
        return (self.data / "admin.key").read_text().strip()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def run(self, *command, env=(), **options):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SUDO_", "SSH_"))}
        own = {"XDG_CONFIG_HOME": str(self.folder / "my config"), "PATH": f"{self.bin}:{os.environ['PATH']}"}
        engine = self.engine.env if self.engine else {"DOCKER_HOST": f"unix://{self.folder}/absent.sock"}
        options.setdefault("input", "")
        env = inherited | own | engine | dict(env)
        return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, **options)

    def again(self, *options, **keywords):
        """Runs the installer with nothing but this install's name and these options."""
        return self.run(INSTALLER, "--name", self.name, *options, **keywords)

    def install(self, *options, **keywords):
        own = ("--data", self.data, "--bin", self.bin, "--port", self.port, "--flavour", "cpu")
        return self.again(*own, *options, **keywords)

    def moebox(self, *arguments, **keywords):
        return self.run(self.bin / self.name, *arguments, **keywords)

    def provide(self, program, script):
        self.bin.mkdir(exist_ok=True)
        (self.bin / program).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / program).chmod(0o755)

    def api(self, method, path, **keywords):
        headers = {"Authorization": f"Bearer {self.key}"}
        response = httpx.request(
            method, f"{self.url}/api/v1{path}", headers=headers, trust_env=False, verify=False, timeout=120, **keywords
        )
        assert response.is_success, response.text
        return response.json()

    def inspect(self, container):
        return json.loads(self.engine.docker("container", "inspect", container))[0]

    def workers(self, *flags):
        return self.engine.docker("ps", "--quiet", *flags, "--filter", f"label=moebox.daemon={self.name}").split()

    @contextlib.contextmanager
    def cleared_afterwards(self):
        try:
            yield self
        finally:
            print(self.engine.run("logs", self.name).stderr)  # pytest shows it when a test fails
            self.engine.run("rm", "--force", self.name)
            self.engine.run("rm", "--force", *self.workers("--all"))


class _Index(http.server.ThreadingHTTPServer):
    allow_reuse_port = True  # runs that share an engine serve the same files


@contextlib.contextmanager
def local_torch_index(engine):
    """The installer's options for a CPU build of torch that pip finds on this disk, which a build cannot see."""
    folders = os.environ.get("PIP_FIND_LINKS", "").split()
    wheels = [wheel for folder in folders for wheel in Path(folder).glob("torch-*+cpu-*.whl")]
    if not wheels:
        yield ()
        return
    root, port_file = engine.folder / "torch-index", engine.folder / "torch-index.port"
    (root / "torch").mkdir(parents=True, exist_ok=True)
    for wheel in wheels:
        with contextlib.suppress(FileExistsError):
            (root / "torch" / wheel.name).symlink_to(wheel)
    if not port_file.exists():  # the address is part of the build cache's key
        port_file.write_text(str(free_port()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with _Index(("127.0.0.1", int(port_file.read_text())), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield "--torch-index", f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
