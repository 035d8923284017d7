"""Python, on a machine that seems to have one card: `python -m tests.support.gpu.rehearsal -m MODULE ...`, or `-c`.

The driver and NVML are stand-ins, and the emulator runs the kernels. NVRTC and cuBLAS are opened for real, and NVRTC
compiles all that is loaded. It is also a plugin, which does the same for each of pytest's processes.
"""

import runpy
import sys
from types import SimpleNamespace

import pynvml
import pytest

from appliance.hardware import detect
from appliance.hardware.gpus import GpuSurvey
from engine.backends.cuda import cublas, kernel_cache, libraries
from engine.backends.cuda.nvrtc import Nvrtc
from engine.planner.machine import Gpu
from engine.units import GIB
from tests.support.gpu.cards import uuid_of
from tests.support.gpu.device import EmulatedDevice
from tests.support.gpu.standin import StandIn

CARD = Gpu("Stand-in", uuid_of(0), "8.6", 8192, 8192, 4, 16)


class Rehearsal(StandIn):
    def __init__(self):
        patch = pytest.MonkeyPatch()
        super().__init__(patch, EmulatedDevice(8 * GIB))
        patch.setattr(detect, "survey_gpus", lambda *_: GpuSurvey("580.95.05", (CARD,)))
        patch.setattr(pynvml, "nvmlInit", lambda: None)
        patch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
        patch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(used=self.cards[0].reserved))

    def _open(self, name, releases):
        if name == "nvrtc":
            return Nvrtc(releases)
        libraries.Library(libraries.open_toolkit(name, releases), cublas.PROTOTYPES, None)
        return self

    def _build(self, nvrtc, kernels, capability, folder):
        kernel_cache.build(nvrtc, kernels, capability, folder)
        return super()._build(nvrtc, kernels, capability, folder)

    def cuDevicePrimaryCtxRelease(self, card):
        super().cuDevicePrimaryCtxRelease(card)
        self.cards = (EmulatedDevice(8 * GIB),)


def pytest_configure():
    Rehearsal()


if __name__ == "__main__":
    Rehearsal()
    way, program, *sys.argv[1:] = sys.argv[1:]
    if way == "-c":
        exec(program)
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
