"""`moebox doctor`."""

import json
import subprocess
import sys

import pytest
import typer

from appliance.cli import diagnosis, doctor
from engine.backends.cpu import _native
from engine.backends.cuda.device import CompileError
from engine.errors import MoeboxError
from tests.support.gpu.device import EmulatedDevice
from tests.support.gpu.hybrid import computer
from tests.support.gpu.standin import StandIn


def run(capsys, **options):
    with pytest.raises(typer.Exit) as ended:
        doctor.doctor(**options)
    return ended.value.exit_code, capsys.readouterr().out


def with_cards(monkeypatch, *mebibytes):
    machine, profile = computer(*mebibytes)
    monkeypatch.setattr(diagnosis, "detect_machine", lambda: machine)
    monkeypatch.setattr(diagnosis, "choose_profile", lambda *_: profile)


@pytest.mark.slow
def test_the_report_on_this_machine():
    done = subprocess.run([sys.executable, "-m", "appliance", "doctor", "--json"], capture_output=True, check=False)
    report = json.loads(done.stdout)
    states = {check["name"]: check["state"] for check in report["checks"]}
    assert (done.returncode, report["ok"], states["CPU"], states["Docker"]) == (0, True, "ok", "absent")
    assert report["machine"]["nodes"]


@pytest.mark.skipif(len(_native.available_isas()) < 2, reason="this CPU has only the portable kernels")
def test_a_wrong_cpu_kernel_fails_it(monkeypatch, capsys):
    with_cards(monkeypatch)
    monkeypatch.setattr("engine.backends.cpu.selfcheck.TOLERANCE", -1)
    code, text = run(capsys, as_json=False)
    assert code == 1
    assert "CPU: failed\n  The " in text
    assert "GPU: absent" in text


@pytest.mark.slow
def test_a_card_that_is_not_there_fails_if_a_kernel_of_any_family_does_not_compile(monkeypatch, capsys):
    asked = set()

    def build(nvrtc, kernels, capability, folder):
        asked.update(kernel.name.removeprefix("moebox::").partition("<")[0] for kernel in kernels)
        raise CompileError("NVRTC refused a kernel", "report it")

    monkeypatch.setattr(diagnosis, "Nvrtc", lambda releases: None)
    monkeypatch.setattr(diagnosis, "build", build)
    code, text = run(capsys, card="8.9")
    assert (code, "Card 8.9: failed\n  NVRTC refused a kernel" in text) == (1, True)
    assert asked >= {"attend", "merge", "route", "split", "convolve", "delta"}


@pytest.mark.parametrize("card", ["89", "sm_89", "8,9", "8.9.0", "", "RTX 4090"])
def test_a_card_is_named_by_its_compute_capability(card):
    with pytest.raises(MoeboxError, match=r"is not a compute capability: write it like 8\.9"):
        doctor.doctor(card=card)


@pytest.mark.slow
def test_a_card_that_no_image_runs_fails(capsys):
    code, text = run(capsys, card="5.2")
    assert (code, "no profile gives an image for compute capability 5.2" in text) == (1, True)


@pytest.mark.full
def test_each_card_is_checked(monkeypatch, capsys):
    with_cards(monkeypatch, 512, 512)
    cuda = StandIn(monkeypatch, EmulatedDevice(memory=1 << 20), EmulatedDevice())
    code, text = run(capsys, as_json=True)
    _, short, sound, _ = json.loads(text)["checks"]
    assert (code, short["state"], sound["state"], cuda.mistakes) == (1, "failed", "ok", [])
    assert "is free now" in short["lines"][-1]
    assert cuda.cards[1].replays
