"""Picks what starts workers, and says how Docker stands."""

from dataclasses import dataclass

from appliance.home import Home, RuntimeChoice
from appliance.workers.docker.connection import ADD_GPU_RUNTIME
from appliance.workers.docker.runtime import MODEL_LABEL, DockerRuntime
from appliance.workers.process import ProcessRuntime
from appliance.workers.runtime import Runtime
from engine.errors import MoeboxError

NO_IMAGE = "Docker has no Moebox image: `compose/install.sh --build-only` makes one"


@dataclass(frozen=True)
class DockerReport:
    usable: bool
    lines: tuple[str, ...]


def choose_runtime(choice: RuntimeChoice, home: Home) -> tuple[Runtime, str]:
    """With a sentence for the user. `auto` stays with Docker while containers that it started may hold their models."""
    has_containers = any(home.containers.iterdir())
    if choice == "docker" or (choice == "auto" and has_containers):
        return DockerRuntime(home), "Workers run in Docker containers."
    note = " Containers of an earlier daemon may be running: `moebox down` stops them." if has_containers else ""
    if choice == "auto":
        try:
            docker = DockerRuntime(home)
            if docker.images():
                return docker, "Workers run in Docker containers."
            note = f" {NO_IMAGE}."
        except MoeboxError as error:
            note = f" Containers cannot be used: {error.cause}."
    return ProcessRuntime(home.sockets), f"Workers run as child processes.{note}"


def docker_report(home: Home) -> DockerReport:
    try:
        docker = DockerRuntime(home)
        info, images, containers, cdi = docker.info(), docker.images(), docker.containers(), docker.cdi_devices()
    except MoeboxError as error:
        return DockerReport(False, (str(error),))
    if any(name.startswith("nvidia.com/gpu=") for name in cdi):
        gpus = "GPUs are offered through CDI"
    elif "nvidia" in (info.get("Runtimes") or {}):
        gpus = "GPUs are offered through NVIDIA's runtime"
    else:
        gpus = f"no GPU runtime is registered; for a GPU, {ADD_GPU_RUNTIME}"
    lines = [
        f"Docker {info['ServerVersion']}, with cgroup v{info.get('CgroupVersion', 1)} and {info['NCPU']} CPUs",
        *([f"image {each.name:.40}: flavour {each.flavour or 'unknown'}" for each in images] or [NO_IMAGE]),
        gpus,
        *(f"worker of {each['Labels'].get(MODEL_LABEL)}: {each['Status']}" for each in containers),
    ]
    return DockerReport(bool(images), tuple(lines))
