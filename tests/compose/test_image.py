"""What the Dockerfile builds."""

import json

import pytest

from tests.support.install import ROOT, refused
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
