"""NVIDIA's libraries, in the versions that pyproject.toml pins, opened as a worker opens them."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest

from engine.backends.cuda import cublas
from engine.backends.cuda.libraries import MissingLibrary, find_toolkit, usable_releases
from engine.backends.cuda.nvrtc import Nvrtc
from tests.support import needs
from tests.support.gpu.standin import CUBLAS

pytestmark = pytest.mark.slow

EXTRAS = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]["optional-dependencies"]
MAPPED = """
import sys
from engine.backends.cuda import cublas, nvrtc

releases = [int(sys.argv[1])]
nvrtc.Nvrtc(releases).compile("__global__ void one(int* x) { *x = 1; }", ["one"], (8, 6))
cublas.version(releases)
print(open("/proc/self/maps").read())
"""


def pinned(release):
    """The version of each library, which must be the one installed."""
    versions = {}
    for name, pin in (requirement.split("==") for requirement in EXTRAS[f"cuda{release}"]):
        try:
            installed = version(name)
        except PackageNotFoundError:
            installed = None
        if installed != pin:
            needs.missing(f"{name} {pin} is not installed: scripts/setup.sh cuda{release}")
        versions["nvrtc" if "nvrtc" in name else "cublas"] = pin.split(".")
    return versions


def python(*arguments, **variables):
    """A process of its own, since a library that another test has opened would hide one that cannot be found."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"} | variables
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("card", "release"), [("8.9", 13), ("12.0", 13), ("6.0", 12)])
def test_the_doctor_compiles_for_a_card_that_is_not_there(card, release):
    pins = pinned(release)
    compiled, opened = json.loads(python("-m", "appliance", "doctor", "--card", card, "--json"))["checks"]
    assert (compiled["state"], opened["state"]) == ("ok", "ok")
    assert compiled["lines"][0].startswith(f"NVRTC {'.'.join(pins['nvrtc'][:2])} compiled")
    assert compiled["lines"][0].endswith(f"sm_{card.replace('.', '')}")
    assert f"cuBLAS {'.'.join(pins['cublas'][:3])} " in opened["lines"][0]


@pytest.mark.parametrize("release", [12, 13])
@pytest.mark.parametrize("other_toolkit", [False, True])
def test_a_library_gets_the_companion_that_lies_beside_it(release, other_toolkit, tmp_path):
    minor = pinned(release)["nvrtc"][1]
    for name in (f"libcublasLt.so.{release}", f"libnvrtc-builtins.so.{release}.{minor}"):
        subprocess.run(["g++", "-shared", "-xc++", os.devnull, "-o", tmp_path / name], check=True)
    maps = python("-c", MAPPED, str(release), **{"LD_LIBRARY_PATH": str(tmp_path)} if other_toolkit else {})
    folders = {name: Path(folder) for folder, name in re.findall(r"(/\S+)/lib(nvrtc[\w-]*|cublas\w*)\.so", maps)}
    assert folders["nvrtc-builtins"] == folders["nvrtc"] == find_toolkit("nvrtc", [release]).parent
    assert folders["cublasLt"] == folders["cublas"] == find_toolkit("cublas", [release]).parent


@pytest.mark.parametrize("release", [12, 13])
def test_cublas_is_called_as_its_header_declares(release):
    pinned(release)
    header = (find_toolkit("cublas", [release]).parents[1] / "include/cublas_api.h").read_text()
    for name, parameters in cublas.PROTOTYPES.items():
        declared = re.search(rf"CUBLASWINAPI\s+{name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        wide = ["*" in each or bool(re.search("Handle_t|Stream_t|size_t", each)) for each in declared]
        assert (
            wide == [each.__name__ != "c_int" for each in parameters] == [c.__name__ != "c_int" for c in CUBLAS[name]]
        )
    for name, value in vars(cublas).items():
        assert not name.startswith("CUBLAS_") or re.search(rf"\b{name} = {value}\b", header)


@pytest.mark.parametrize(("driver", "card", "release"), [(13, (8, 6), "13"), (12, (8, 6), "12"), (13, (7, 0), "12")])
def test_of_two_wheels_the_newest_that_the_driver_and_the_card_run_is_taken(driver, card, release):
    pinned(12), pinned(13)
    assert Nvrtc(usable_releases(driver, card)).version.startswith(release)


def test_a_library_of_another_release_is_refused_by_name():
    pinned(13)
    with pytest.raises(MissingLibrary, match=r"need that of CUDA 11, and .*libnvrtc\.so\.1[23].*'\.\[cuda11\]'"):
        Nvrtc([11])
