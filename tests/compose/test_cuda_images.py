"""The CUDA images, as far as a machine without a GPU can try them. Each build downloads several GB."""

import json
import os
import tomllib

import pytest

from tests.support.install import ROOT

pytestmark = pytest.mark.full

CONFINED = (
    *("--network", "none", "--read-only", "--cap-drop", "ALL", "--cap-add", "SYS_NICE", "--user", "4242:4242"),
    *("--security-opt", "no-new-privileges", "--tmpfs", "/tmp"),
)
INSTALLED = (
    "from importlib.metadata import distributions as d; print(*(f'{each.name}=={each.version}' for each in d()))"
)


@pytest.mark.parametrize(("flavour", "card"), [("cuda12", "6.0"), ("cuda13", "12.0")])
def test_a_confined_worker_compiles_its_kernels(docker_engine, base_image, flavour, card):
    """MOEBOX_TEST_CUDA12_TORCH and MOEBOX_TEST_CUDA12_TORCH_INDEX name another torch, where the usual cannot be had."""
    arguments = {"BASE_IMAGE": base_image, "FLAVOUR": flavour, "PIP_INDEX_URL": os.environ.get("PIP_INDEX_URL", "")}
    arguments |= {
        name: os.environ.get(f"MOEBOX_TEST_{flavour.upper()}_{name}", "") for name in ("TORCH", "TORCH_INDEX")
    }
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    docker_engine.docker("build", "--force-rm", "--network", "host", *flags, "--tag", f"moebox:{flavour}", ROOT)
    run, image = ("run", "--rm", *CONFINED), f"moebox:{flavour}"
    report = json.loads(docker_engine.docker(*run, image, "doctor", "--card", card, "--json"))
    assert [check["state"] for check in report["checks"]] == ["ok", "ok"]
    installed = docker_engine.docker(*run, "--entrypoint", "python", image, "-c", INSTALLED).split()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras[flavour]) <= set(installed)
    assert not [each for each in installed if each.startswith("triton")]
