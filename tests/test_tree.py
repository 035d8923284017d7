"""The project stands by itself: it names nothing beside its checkout, and `make lint` sees a wrong import."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.install import PACKAGES, ROOT

# Written so that this file does not match.
OUTSIDE = re.compile(rb"\.\./share[d]\b|\b(DESIGN|STYLE|FACTS|CASES)\.m[d]\b")
MADE = {".git", ".venv", "__pycache__", "build", "dist", ".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"}


def project_files():
    for folder, folders, files in os.walk(ROOT):
        folders[:] = set(folders) - MADE
        yield from (Path(folder, name) for name in files if not name.endswith((".gguf", ".safetensors")))


def test_no_file_points_outside_the_checkout():
    files = list(project_files())
    assert {ROOT / "README.md", ROOT / ".ci/run", Path(__file__)} <= set(files)
    assert [
        file for file in files if not file.resolve().is_relative_to(ROOT) or OUTSIDE.search(file.read_bytes())
    ] == []


@pytest.mark.slow
def test_an_import_in_the_wrong_direction_breaks_its_contract(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", "static"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    wrong = {
        "engine.worker": "appliance.home",
        "appliance.cli.up": "webui",
        "appliance.store": "torch",
        "webui.language": "appliance.cli.output",
        "engine.graph.ops": "engine.planner.plan",
        "engine.backends.reference.ops": "engine.backends.cpu",
        "engine.version": "transformers",
    }
    for module, imported in wrong.items():
        with (tmp_path / f"{module.replace('.', '/')}.py").open("a") as file:
            file.write(f"\n\ndef later():\n    import {imported}\n")
    # With -S, since an editable install's hook would lead past the copy to the checkout.
    command = [sys.executable, "-S", Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    env = os.environ | {"COLUMNS": "500", "PYTHONPATH": sysconfig.get_path("purelib")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "0 kept" in done.stdout, done.stdout
    assert [module for module, imported in wrong.items() if f"{module} -> {imported}" not in done.stdout] == []
