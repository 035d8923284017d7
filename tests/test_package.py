"""What pip installs: the sdist, the wheel and a git URL, each away from the checkout and through to a chat."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from engine.backends.cuda.source import KERNELS, whole_source
from tests.support import needs
from tests.support.daemon import running_daemon
from tests.support.install import PACKAGES, ROOT, succeeded
from tests.support.models import real_gguf

pytestmark = pytest.mark.slow

STRAYS = ("engine/old.so", "engine/__pycache__/x.pyc", "webui/.mypy_cache/x", "profiles/x.gguf", "admin.key", "m/x.bin")
SOURCES_OF_KERNELS = """
import json, engine, sys
from engine.backends.cuda.source import KERNELS, whole_source

assert engine.__file__.startswith(sys.prefix), engine.__file__
print(json.dumps({file.name: whole_source(file.name) for file in KERNELS.glob("*.cu")}))
"""


def run(*command, **options):
    return succeeded(subprocess.run(command, capture_output=True, text=True, **options))


def product_files():
    files = (file.relative_to(ROOT) for package in PACKAGES for file in (ROOT / package).rglob("*") if file.is_file())
    return {str(file) for file in files if "__pycache__" not in file.parts and file.suffix != ".so"}


def packed_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}


@pytest.fixture
def away(tmp_path, monkeypatch):
    """A new environment. Nothing leads from it, or from the working folder, to the checkout."""
    venv.create(tmp_path / "venv", symlinks=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path / "venv"


def pip_install(environment, *arguments):
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", *arguments)


def install_whole(environment, source):
    # Where pip finds a CPU build of the tests' own torch, this saves the gigabytes of a CUDA build.
    pip_install(environment, source, f"torch=={version('torch').partition('+')[0]}")


def use(environment):
    """As a new owner does, with the default runtime and no Docker."""
    assert json.loads(run(environment / "bin/python", "-c", SOURCES_OF_KERNELS)) == {
        file.name: whole_source(file.name) for file in KERNELS.glob("*.cu")
    }
    moebox = environment / "bin/moebox"
    with running_daemon(Path("home").absolute(), moebox=[moebox], runtime="auto") as daemon:
        assert "Workers run as child processes" in daemon.output()
        run(moebox, "pull", real_gguf(needs.SMOLLM, "Q8_0"), "--name", "smol", env=daemon.env)
        run(moebox, "start", "smol", "--context", "512", "--temperature", "0", "--max-new-tokens", "12", env=daemon.env)
        assert "Paris" in run(moebox, "chat", "smol", input="What is the capital of France?", env=daemon.env)
        assert daemon.http.get("/api/v1/catalog").raise_for_status().json()
        daemon.http.post("/login", data={"key": daemon.key})
        page = daemon.http.get("/chat/smol", headers={"Accept-Language": "zh"}).raise_for_status().text
        assert 'lang="zh-Hans"' in page
        assets = re.findall(r'(?:src|href)="\.\.(/assets/[^"]+)"', page)
        assert assets and all(daemon.http.get(asset).status_code == 200 for asset in assets)


def test_the_sdist_and_its_wheel_have_all_the_product_and_nothing_stray(tmp_path):
    # Other tests write to the caches meanwhile, and a file that goes in mid-copy would fail it.
    made = shutil.ignore_patterns(".venv", ".git", "build", "*_cache", "__pycache__", ".hypothesis")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=made)
    for stray in STRAYS:
        (clone / stray).parent.mkdir(exist_ok=True)
        (clone / stray).touch()
    build = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "-Cwheel.cmake=false", clone)
    run(*build, "--outdir", tmp_path / "by sdist")
    run(*build, "--outdir", tmp_path / "direct", "--wheel")
    with tarfile.open(*tmp_path.glob("by sdist/*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames() if "/docs/" not in name}
    assert names == product_files() | {".gitignore", "CMakeLists.txt", "PKG-INFO", "README.md", "pyproject.toml"}
    assert [packed_in(wheel) for wheel in tmp_path.glob("*/*.whl")] == [product_files()] * 2


def test_a_missing_compiler_is_named_with_its_remedy(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        f"-Cbuild-dir={tmp_path}",
        ROOT,
    ]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CXX": "absent"}, capture_output=True, text=True)
    assert done.returncode and "apt-get install g++ python3-dev" in done.stderr, done.stderr


def test_the_wheel_reaches_a_chat(away):
    """It is built from the objects that setup left in build/, and borrows the tests' own libraries."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", "wheel", ROOT)
    (wheel,) = Path("wheel").iterdir()
    assert packed_in(wheel) == {
        *product_files(),
        f"engine/backends/cpu/_native{sysconfig.get_config_var('EXT_SUFFIX')}",
    }
    pip_install(away, "--no-deps", wheel)
    (packages,) = away.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    use(away)


@pytest.mark.full
def test_a_wheel_of_the_sdist_reaches_a_chat_in_an_empty_environment(away):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    install_whole(away, *Path("dist").glob("*.whl"))
    use(away)


@pytest.mark.full
def test_a_git_url_reaches_a_chat_in_an_empty_environment(away):
    """This installs the last commit."""
    needs.program("git", "apt-get install git")
    if not (ROOT / ".git").exists():
        needs.missing("this is not a git checkout")
    install_whole(away, f"git+{ROOT.as_uri()}")
    use(away)
