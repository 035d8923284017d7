"""scripts/setup.sh on a machine that lacks what it needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts/setup.sh"


@pytest.fixture
def refusal(tmp_path):
    """Runs a copy of the script where it must refuse, and gives what it said."""

    def refusal(**variables):
        clone = tmp_path / "a clone"
        (clone / "scripts").mkdir(parents=True)
        script = shutil.copy(SCRIPT, clone / "scripts")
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
