"""NVRTC and the cache of what it builds."""

import pytest

from engine.backends.cuda.device import CompileError, GpuError, Kernel
from engine.backends.cuda.kernel_cache import build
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
def built(nvrtc, tmp_path):
    (file := tmp_path / "pick.cu").write_text(SOURCE)

    def built(name="pick<3>", capability=(8, 6)):
        return build(nvrtc, [Kernel(str(file), name)], capability, tmp_path / "cache")[str(file)]

    return built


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


def test_what_cannot_be_compiled_says_why(built, nvrtc):
    with pytest.raises(CompileError, match="absent"):
        built("absent")
    with pytest.raises(CompileError, match=r"compute capability 3\.5: use the cuda12 image"):
        built(capability=(3, 5))
    assert nvrtc.target((8, 5)) == "sm_80"
