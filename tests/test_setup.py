"""scripts/setup.sh on a machine that lacks what it needs."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.install import refused
from tests.support.serving import free_port

SCRIPTS = Path(__file__).parent.parent / "scripts"


@pytest.fixture
def refusal(tmp_path):
    """Runs a copy of the script where it must refuse, and gives what it said."""

    def refusal(**variables):
        clone = tmp_path / "a clone"
        script = shutil.copytree(SCRIPTS, clone / "scripts") / "setup.sh"
        result = subprocess.run([script], env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 2
        assert not (clone / ".venv").exists()
        return result.stderr

    return refusal


def test_one_run_names_both_a_missing_python_and_a_missing_compiler(refusal):
    errors = [line for line in refusal(PYTHON="no-python", CXX="no-compiler").splitlines() if line.startswith("error")]
    python, compiler = errors
    assert "Python 3.11 or newer was not found (tried: no-python). Run: " in python
    assert "C++20 compiler" in compiler
    assert "(tried: no-compiler). Run: " in compiler


def test_a_python_without_venv_is_named(refusal, tmp_path):
    (tmp_path / "ensurepip.py").write_text("raise ImportError")
    assert "lacks its venv module. Run: " in refusal(PYTHON=sys.executable, PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize(
    ("card", "libraries"),
    [("8.9, 24564, 580.95.05", "cuda13"), ("8.9, 24564, 550.54.14", "cuda12"), ("6.1, 24576, 580.95.05", "cuda12")],
)
def test_the_libraries_that_the_card_and_its_driver_need_are_installed(tmp_path, card, libraries):
    """The environment is a made-up one, whose pip only lists what it is asked for."""
    for folder in ("scripts", "compose"):
        shutil.copytree(SCRIPTS.parent / folder, tmp_path / folder)
    for file in ("pyproject.toml", "CMakeLists.txt"):
        shutil.copy(SCRIPTS.parent / file, tmp_path)
    (tmp_path / "engine/native").mkdir(parents=True)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    python = f'[ "$1" = -m ] || exec {sys.executable} "$@"; for last; do :; done; [ ! -f "$last" ] || cat "$last"'
    for name, text in {"pip": f"{programs}/python", "python": python, "nvidia-smi": f"echo {card}"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o755)
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "MOEBOX_TORCH_INDEX": "unused"}
    done = subprocess.run([tmp_path / "scripts/setup.sh"], env=env, capture_output=True, text=True, check=True)
    extras = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [line for line in done.stderr.splitlines() if line.startswith("nvidia-cu")] == extras[libraries]


@pytest.mark.slow
def test_the_mirror_that_is_down_is_named(tmp_path):
    script = shutil.copytree(SCRIPTS, tmp_path / "scripts") / "setup.sh"
    shutil.copy(SCRIPTS.parent / "pyproject.toml", tmp_path)
    down = f"127.0.0.1:{free_port()}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith(("_proxy", "_links"))}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0", "MOEBOX_TORCH_INDEX": f"http://me:secret@{down}/cpu"}

    def said(**variables):
        return refused(subprocess.run([script], env=env | variables, capture_output=True, text=True))

    assert f"the torch index (MOEBOX_TORCH_INDEX) at http://{down}/cpu cannot be reached" in said()
    assert f"the proxy at http://{down} cannot be reached" in said(HTTPS_PROXY=f"http://{down}")
