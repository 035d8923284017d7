"""What the installer decides and refuses before it needs an engine."""

import re

import pytest

from appliance.hardware.gpu_choice import choose_gpus
from appliance.hardware.profile_files import shipped_profiles
from engine.planner.machine import Gpu
from tests.support.install import INSTALLER, ROOT, Host, refused, succeeded


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--modles", "/a"], "there is no option '--modles': --help lists them"),
        (["/a"], "there is no option '/a'"),
        (["--lan=no"], "there is no option '--lan=no'"),
        (["--data"], "--data needs a value"),
        (["--data", "--lan"], "--data needs a value"),
        (["--models", ""], "--models needs a folder"),
        (["--models", "/a\nb"], "holds a line break"),
        (["--forget-models", "/a"], "/a is not one of the model folders (there are none)"),
        (["--port", "80"], "give a number from 1024 to 65535"),
        (["--port=65536"], "give a number from 1024 to 65535"),
        (["--port", "8470x"], "give a number from 1024 to 65535"),
        (["--flavour", "cuda"], "use auto, cpu, cuda12 or cuda13"),
        (["--name", "../x"], "'../x' cannot name an install"),
        (["--pip-index", "ftp://me:secret@mirror.invalid"], "'ftp://mirror.invalid' cannot be --pip-index"),
        (["--uninstall"], "there is no install named"),
    ],
)
def test_a_mistake_is_named_and_makes_nothing(tmp_path, options, said):
    host = Host(tmp_path)
    assert said in refused(host.install(*options))
    assert not host.data.exists()


@pytest.mark.parametrize(
    ("address", "docker", "said"),
    [
        ("ssh://elsewhere.invalid", "exit 1", "run this on the engine's own machine"),
        (None, "exit 1", "Docker does not answer at"),
        (None, "echo 19.03.1", "Docker is version 19.03.1"),
        (None, "[ $1 = info ] && echo 'Debian|[name=rootless]' || echo 28.2.2", "this Docker maps users"),
        (None, "[ $1 = info ] && echo 'Docker Desktop|[]' || echo 28.2.2", "use Docker Engine"),
        (None, "[ $1 = info ] && echo 'Ubuntu Core 22|[]' || echo 28.1.1", "Docker's snap cannot"),
    ],
)
def test_a_docker_that_will_not_do_is_explained(tmp_path, address, docker, said):
    host = Host(tmp_path)
    host.provide("docker", docker)
    assert said in refused(host.install(env={"DOCKER_HOST": address} if address else {}))


def test_a_compose_1_that_the_engine_refuses_is_named_before_any_change(tmp_path):
    host = Host(tmp_path)
    host.provide("docker", "[ $1 != compose ] && echo 29.0.0")
    host.provide("docker-compose", "[ $1 = version ] && echo 1.29.2 || ! echo 'client version 1.38 is too old' >&2")
    assert "(client version 1.38 is too old): install Compose 2" in refused(host.install())
    assert not host.data.exists()


def test_the_manual_names_every_option_and_no_other(tmp_path):
    def options(text):
        return set(re.findall(r"--[a-z][a-z-]+", text))

    helped = options(succeeded(Host(tmp_path).run(INSTALLER, "--help")))
    table = re.findall(r"^\| (`--.*?) \|", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    assert options(" ".join(table)) == helped


def detect(host, before=""):
    script = "set -e; declare -A OPTION; . scripts/messages.sh; . compose/parts/flavour.sh"
    return host.run("bash", "-c", f"{script}; {before} detect_flavour", cwd=ROOT)


def test_the_installer_and_the_planner_choose_the_same_flavour(tmp_path):
    class Machine:
        def __init__(self, cards, driver):
            self.driver = driver
            self.gpus = [
                Gpu(name="A card", uuid=f"GPU-{index}", compute_capability=capability, memory_mib=mib, free_mib=mib)
                for index, (capability, mib) in enumerate(cards)
            ]

    singles = [[(capability, 16000)] for capability in ("5.2", "6.0", "7.0", "7.5", "9.0", "10.0", "12.1", "13.0")]
    mixed = [[("6.1", mib), ("12.0", 16000)] for mib in (8000, 16000, 24000)] + [[("6.1", 8000), ("8.9", 24000)]]
    host, chosen = Host(tmp_path), set()
    for driver in ("520.61.05", "525.60.13", "575.57", "580.65.06"):
        for cards in [*singles, *mixed, [("12.1", None)]]:
            lines = "".join(f"{capability}, {mib or '[N/A]'}, {driver}\n" for capability, mib in cards)
            host.provide("nvidia-smi", f"printf '{lines}'")
            planned = choose_gpus(Machine(cards, driver), shipped_profiles().gpu).image
            chosen.add(planned)
            if planned == "cpu":
                assert "upgrade the driver, or give --flavour cpu" in refused(detect(host)), lines
            else:
                assert succeeded(detect(host)) == f"{planned}\n", lines
    assert chosen == {"cpu", "cuda12", "cuda13"}


@pytest.mark.parametrize(
    "card", ["has_nvidia_card() { true; };", "has_nvidia_card() { false; }; OPTION[chosen-flavour]=cuda13;"]
)
def test_a_lost_driver_is_never_taken_for_a_machine_without_cards(tmp_path, card):
    host = Host(tmp_path)
    host.provide("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "driver does not answer (Driver/library version mismatch)" in refused(detect(host, card))
    assert succeeded(detect(host, "has_nvidia_card() { false; };")) == "cpu\n"
