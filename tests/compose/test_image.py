"""What the Dockerfile builds."""

import base64
import http.server
import json
import os
import re
import subprocess
import threading

import pytest

from tests.support.install import ROOT, refused, succeeded
from tests.support.serving import free_port

pytestmark = pytest.mark.slow


def test_the_image_has_a_health_check_and_no_tools(docker_engine, cpu_image):
    config = json.loads(docker_engine.docker("image", "inspect", cpu_image))[0]["Config"]
    assert config["Labels"]["moebox.flavour"] == "cpu"
    assert config["User"] == "10001:10001"
    assert not config.get("Volumes")  # each worker would get a writable one
    inside = ("run", "--rm", "--network", "none", "--entrypoint", "bash", cpu_image, "-c")
    assert docker_engine.docker(*inside, "command -v cc gcc g++ clang cmake ninja make pip pytest; true") == ""
    assert config["Healthcheck"]["Test"] == ["CMD", "moebox-health"]
    assert docker_engine.run(*inside, "moebox-health").returncode == 1


PASSWORD = "s3cret&of-the-mirror"


class Mirror(http.server.BaseHTTPRequestHandler):
    """Asks for the password, and then sends apt on to where the base image gets its packages."""

    def do_GET(self):
        is_let_in = self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
        self.server.served += is_let_in
        self.send_response(302 if is_let_in else 401)
        self.send_header("Location", f"http://deb.debian.org{self.path}")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.mark.parametrize("buildkit", ["0", "1"], ids=["classic builder", "BuildKit"])
def test_a_password_is_in_no_layer_and_no_history(docker_engine, base_image, tmp_path, buildkit):
    """Of the stage that the image is built on. What follows it only copies files, as the next test shows."""
    env = os.environ | docker_engine.env | {"DOCKER_BUILDKIT": buildkit}
    if buildkit == "1" and subprocess.run(["docker", "build", "--help"], env=env, capture_output=True).returncode:
        pytest.skip("this Docker client has no BuildKit")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        mirror.served, address = 0, f"http://me:{PASSWORD}@127.0.0.1:{mirror.server_port}"
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        names = ("APT_MIRROR", "PIP_INDEX_URL", "TORCH_INDEX", "https_proxy")
        arguments = [f"--build-arg={name}={address}" for name in names] + [f"--build-arg=BASE_IMAGE={base_image}"]
        command = ["docker", "build", "--network=host", "--target=system", "--tag=moebox-test-system", *arguments, ROOT]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        mirror.shutdown()
    assert "s3cret" not in succeeded(done) + done.stderr and mirror.served
    docker_engine.docker("save", "--output", tmp_path / "image.tar", "moebox-test-system")
    docker_engine.docker("image", "rm", "moebox-test-system")
    assert subprocess.run(["grep", "--quiet", "--text", "s3cret", tmp_path / "image.tar"]).returncode == 1
    (tmp_path / "image.tar").unlink()


def test_the_images_history_has_no_argument_but_the_flavour(docker_engine, cpu_image):
    history = docker_engine.docker("history", "--no-trunc", "--format", "{{.CreatedBy}}", cpu_image)
    assert set(re.findall(r"\bARG (\w+)", history)) == {"FLAVOUR"}


def test_a_torch_of_another_flavour_fails_the_build(docker_engine, cpu_image):
    inside = ("run", "--rm", "--interactive", "--network", "none", "--entrypoint", "python", cpu_image)
    done = docker_engine.run(*inside, "-", "cuda12", input=(ROOT / "scripts/image/check_torch.py").read_text())
    assert done.returncode == 1
    assert "is a cpu build: name a torch index that holds the cuda12 builds" in done.stderr


def test_every_source_that_is_down_is_named_in_one_run(host):
    down = f"127.0.0.1:{free_port()}"
    mirrors = ("--apt-mirror", f"http://{down}/debian/", "--torch-index", f"http://{down}/cpu")
    said = refused(host.install(*mirrors, env={"PIP_INDEX_URL": f"http://me:secret@{down}/simple"}))
    assert f"the apt mirror at http://{down} cannot be reached" in said
    assert f"the package index at http://{down}/simple cannot be reached" in said
    assert f"the torch index at http://{down}/cpu cannot be reached" in said
    assert "secret" not in said

    said = refused(host.install(*mirrors, "--proxy", down))
    assert f"the proxy at http://{down} cannot be reached" in said
    assert "torch" not in said.partition("error:")[2]
    assert not host.data.exists()
