"""NVRTC and the cache of what it builds."""

import pytest

from engine.backends.cuda.device import CompileError, GpuError, Kernel
from engine.backends.cuda.kernel_cache import build
from engine.backends.cuda.libraries import usable_releases
from engine.backends.cuda.nvrtc import Nvrtc
from engine.backends.cuda.source import TABLES
from tests.support import needs

pytestmark = pytest.mark.slow

SOURCE = '#include "formats/tables.h"\ntemplate <int N> __global__ void pick(int* x) { *x = moebox::tables.iq4[N]; }'


@pytest.fixture
def nvrtc():
    try:
        return Nvrtc()
    except GpuError as error:
        needs.missing(str(error))


@pytest.fixture
def built(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEBOX_KERNEL_CACHE", str(tmp_path / "cache"))
    (file := tmp_path / "pick.cu").write_text(SOURCE)
    return lambda name="pick<3>", capability=(8, 6): build(nvrtc, [Kernel(str(file), name)], capability)[str(file)]


def test_a_kernel_is_compiled_once_for_each_card_and_again_if_its_file_is_damaged(built, tmp_path, monkeypatch):
    first = built()
    assert first.image.startswith(b"\x7fELF")
    assert first.symbols.keys() == {"pick<3>", TABLES}
    assert all(symbol.encode() in first.image for symbol in first.symbols.values())
    [kept] = (tmp_path / "cache").iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert built() == first != built(capability=(9, 0))
    monkeypatch.setattr(Nvrtc, "compile", lambda *_: pytest.fail("it was compiled again"))
    assert built() == first


def test_a_cache_that_cannot_be_written_is_reported_and_done_without(built, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert built().image
    assert "cannot keep compiled kernels" in caplog.text


@pytest.mark.parametrize(("driver", "card", "release"), [(13, (8, 6), "13"), (12, (8, 6), "12"), (13, (7, 0), "12")])
def test_of_two_wheels_the_newest_that_the_driver_and_the_card_run_is_taken(nvrtc, driver, card, release):
    assert Nvrtc(usable_releases(driver, card)).version.startswith(release)


def test_a_library_of_another_release_is_refused_by_name(nvrtc):
    with pytest.raises(GpuError, match=r"need that of CUDA 11, and .*libnvrtc\.so\.1[23].* torch for CUDA 11"):
        Nvrtc([11])


def test_what_cannot_be_compiled_says_why(built, nvrtc):
    with pytest.raises(CompileError, match="absent"):
        built("absent")
    with pytest.raises(CompileError, match=r"compute capability 3\.5: use the cuda12 image"):
        built(capability=(3, 5))
    assert nvrtc.target((8, 5)) == "sm_80"
