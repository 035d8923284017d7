"""The kernels compile with both releases of NVRTC, for the cards that each serves, and keep their data in registers."""

import functools
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from gguf import GGMLQuantizationType as Type

from engine.backends.cuda.device import GpuError, Kernel, traits_of
from engine.backends.cuda.nvrtc import Nvrtc
from engine.backends.cuda.source import KERNELS, by_file, whole_source
from engine.modelfile.weight_types import WEIGHT_TYPES
from tests.support import needs
from tests.support.gpu import trials
from tests.support.gpu.rig import Rig

TARGETS = [(12, each) for each in (60, 61, 70, 75, 80, 86, 89, 90)] + [(13, each) for each in (75, 90, 100, 120)]
SPLIT = Kernel("route.cu", "moebox::split")  # of hits from misses, which is no op's own stage
FRAME_SIZE = 0x11  # an attribute in a cubin's .nv.info section
MOST_LOCAL_BYTES = 64  # a few spilt registers, but no tile or sums


@functools.cache
def nvrtc(release):
    try:
        return Nvrtc([release])
    except GpuError as error:
        needs.missing(str(error))


def scenarios():
    """Each is a type of cache, and a maker of trials. Neighbours are alike, so that any twelfth of them is varied."""
    for kind in WEIGHT_TYPES:
        yield "f16", lambda rig, kind=kind: trials.decoding(rig, kind) + trials.products(rig, kind)
    for size, cache in ((64, "f16"), (128, "f16"), (128, "q8_0"), (160, "f32"), (256, "f16"), (512, "f16")):
        yield cache, functools.partial(trials.grouped_attention, key_size=size)
    for kind, absorbs in ((Type.Q8_0, True), (Type.Q4_K, False)):
        yield "f16", functools.partial(trials.latent_attention, kind=kind, absorbs=absorbs)
    yield "f16", trials.batches
    yield "f16", trials.mixed_experts
    yield "f16", lambda rig: trials.row_ops(rig, 64) + trials.routes(rig)
    yield "f16", functools.partial(trials.recurrences, key_size=128, value_size=128, tiled=True)


def kernels_of(chosen, architecture):
    traits = traits_of(divmod(architecture, 10), multiprocessors=4)
    rigs = [(Rig(traits, cache), make) for cache, make in chosen]
    return [SPLIT, *(kernel for rig, make in rigs for kernel in sorted(rig.kernels(make(rig))))]


def function_of(kernel):
    return kernel.name.removeprefix("moebox::").partition("<")[0]


def local_bytes(cubin):
    """For each kernel, from the ELF file's own records."""
    image = cubin.image
    (table,), (count, names) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<HH", image, 0x3C)
    sections = [struct.unpack_from("<I20xQQI", image, table + 64 * index) for index in range(count)]

    def text(section, at):
        return image[sections[section][1] + at :].partition(b"\0")[0].decode()

    named = {text(names, name): rest for name, *rest in sections}
    (at, size, _), (symbols, _, strings), frames = named[".nv.info"], named[".symtab"], {}
    end = at + size
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", image, at)
        if attribute == FRAME_SIZE:
            symbol, frame = struct.unpack_from("<II", image, at + 4)
            frames[text(strings, *struct.unpack_from("<I", image, symbols + 24 * symbol))] = frame
        at += 4 + (length if form == 4 else 0)
    return {name: frames[symbol] for name, symbol in cubin.symbols.items()}


def check(release, architecture, kernels):
    written = "".join(path.read_text() for path in KERNELS.glob("*.cu"))
    assert set(map(function_of, kernels)) == set(re.findall(r"__global__ [^;{]*\b(\w+)\(const ", written))
    compiler, files = nvrtc(release), by_file(kernels)
    with ThreadPoolExecutor(2) as pool:
        cubins = pool.map(
            lambda file: compiler.compile(whole_source(file), files[file], divmod(architecture, 10)), files
        )
        local = {name: size for cubin in cubins for name, size in local_bytes(cubin).items()}
    assert len(local) == sum(map(len, files.values()))
    assert not {name: size for name, size in local.items() if size > MOST_LOCAL_BYTES}


@pytest.mark.slow
@pytest.mark.parametrize(("release", "architecture"), TARGETS)
def test_each_target_compiles_every_function_and_its_share_of_the_types_and_sizes(release, architecture):
    every = list(scenarios())
    share = kernels_of(every[TARGETS.index((release, architecture)) :: len(TARGETS)], architecture)
    met = set(map(function_of, share))
    others = {function_of(each): each for each in kernels_of([every[len(WEIGHT_TYPES) + 1], *every[-2:]], architecture)}
    check(release, architecture, share + [each for name, each in others.items() if name not in met])


@pytest.mark.full
@pytest.mark.parametrize(("release", "architecture"), TARGETS)
def test_each_target_compiles_every_kernel(release, architecture):
    check(release, architecture, kernels_of(scenarios(), architecture))
