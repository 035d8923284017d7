"""The installer's care for folders, ports, cards and what is already installed."""

import shutil
import socket
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.install import Host, refused, succeeded
from tests.support.serving import free_port

pytestmark = pytest.mark.slow


def test_a_folder_that_will_not_do_is_explained_before_a_start(host, cpu_image, tmp_path):
    def refusal(*options, **keywords):
        said = refused(host.install("--image", cpu_image, *options, **keywords))
        assert "Starting" not in said
        return said

    closed, disk, fstab = tmp_path / "closed", tmp_path / "my disk", tmp_path / "fstab"
    closed.mkdir(mode=0o700)
    disk.mkdir()
    fstab.write_text("/dev/absent {} ext4 defaults 0 2\n".format(str(disk).replace(" ", r"\040")))
    assert "is missing or closed to you" in refusal("--models", tmp_path / "absent")
    assert "is a file: give --models its folder" in refusal("--models", fstab)
    assert "would hide the image's own files" in refusal("--models", "/usr")
    assert "holds other files" in refusal("--data", tmp_path)
    for option in ("--models", "--data"):
        said = refusal(option, disk / "models", env={"LIBMOUNT_FSTAB": str(fstab)})
        assert f"is on {disk}, which is not mounted" in said
    assert not list(disk.iterdir())
    assert f"cannot read {closed}: run sudo setfacl" in refusal("--models", closed)


def test_what_belongs_to_others_is_left_alone(host, cpu_image, base_image):
    with socket.create_server(("127.0.0.1", host.port)):
        assert f"port {host.port} is in use" in refused(host.install("--image", cpu_image))
    assert "is not loaded: run docker load" in refused(host.install("--image", "absent:1"))
    assert "is not an image of Moebox" in refused(host.install("--image", base_image))
    host.provide(host.name, "echo mine")
    assert "exists, and is not the installer's" in refused(host.install("--image", cpu_image))
    host.engine.docker("create", "--name", host.name, "--network", "none", cpu_image)
    assert "exists, and is not this install's" in refused(host.install("--image", cpu_image))


def test_cards_that_a_container_cannot_use_stop_the_install(host, cpu_image):
    host.provide("nvidia-smi", "echo '8.9, 24564, 580.65.06'")
    said = refused(host.install("--image", cpu_image, "--flavour", "auto"))
    assert "is a cpu image, not cuda13: load that one, or give --flavour cpu" in said
    if "nvidia" in host.engine.docker("info") or host.run("sh", "-c", "command -v nvidia-ctk").returncode == 0:
        pytest.skip("the rest needs a machine without the NVIDIA container toolkit")

    labelled = host.engine.docker("build", "--quiet", "-", input=f"FROM {cpu_image}\nLABEL moebox.flavour=cuda13")
    options = ("--image", labelled, "--flavour", "auto")
    assert "the NVIDIA container toolkit is not installed: install" in refused(host.install(*options))
    host.provide("nvidia-container-runtime-hook", "")  # for the installer to find, and not the engine
    said = refused(host.install(*options))
    assert "a container cannot use the GPUs" in said
    assert "could not select device driver" in said


def test_an_install_keeps_its_options_and_data_to_the_end(host, cpu_image, tmp_path):
    links, mirror = tmp_path / "links", f"http://127.0.0.1:{free_port()}/hub"
    links.mkdir()
    (links / "away.gguf").symlink_to(tmp_path / "elsewhere/real.gguf")
    options = ("--image", cpu_image, "--models", links, "--hub-mirror", mirror)
    first = host.install(*options, env={"HF_TOKEN": "hf_secret", "SSH_CONNECTION": "192.0.2.1 5 192.0.2.7 2222"})
    succeeded(first)
    key = host.key
    assert f"ssh -N -L {host.port}:127.0.0.1:{host.port} -p 2222 root@192.0.2.7" in first.stdout
    assert f"the hub mirror at {mirror} cannot be reached" in first.stderr
    assert f"is a link to {tmp_path}/elsewhere/real.gguf, which is in no model folder" in first.stderr
    assert "hf_secret" not in first.stdout + first.stderr
    daemon = host.inspect(host.name)
    assert host.engine.docker("images", "--quiet", "--no-trunc", f"moebox:installed-{host.name}") == daemon["Image"]
    assert daemon["Args"][-4:] == ["--host", "127.0.0.1", "--port", str(host.port)]
    assert {f"HF_ENDPOINT={mirror}", "HF_TOKEN=hf_secret"} <= set(daemon["Config"]["Env"])

    # Run again, from a shell with other settings, it changes nothing.
    assert key in succeeded(host.again(env={"HF_ENDPOINT": "http://127.0.0.1:9", "MOEBOX_PORT": "9"}))
    assert host.inspect(host.name)["State"]["StartedAt"] == daemon["State"]["StartedAt"]
    assert "has none: run" in refused(host.again("--data", tmp_path / "new"))
    assert f"it belongs to {tmp_path}" in refused(Host(links, host.engine, host.name).install("--image", cpu_image))

    recipe = f'FROM {cpu_image}\nENTRYPOINT ["sh", "-c", "echo a broken build; exit 1"]'
    said = refused(host.again("--image", host.engine.docker("build", "--quiet", "-", input=recipe)))
    assert "a broken build" in said
    assert "The earlier install is running again" in said
    assert host.inspect(host.name)["Image"] == daemon["Image"]

    assert "On the LAN" in succeeded(host.again("--lan", "--forget-models", links, "--hub-mirror", ""))
    daemon = host.inspect(host.name)
    assert "0.0.0.0" in daemon["Args"]
    assert {mount["Destination"] for mount in daemon["Mounts"]} == {"/var/lib/moebox", "/var/run/docker.sock"}
    assert f"HF_ENDPOINT={mirror}" not in daemon["Config"]["Env"]

    assert succeeded(host.moebox("keys", "reset-admin")).strip() == host.key != key
    assert host.api("GET", "/models") == []

    key = host.key
    assert str(host.data) in succeeded(host.again("--uninstall"))
    assert host.engine.run("container", "inspect", host.name).returncode != 0
    assert not list(host.bin.iterdir())
    assert host.key == key


# Compose 1.29 as it meets a current engine, whose images have no ContainerConfig.
ON_A_CURRENT_ENGINE = """
import docker, compose.cli.main
inspect = docker.APIClient.inspect_image
docker.APIClient.inspect_image = lambda *both: {k: v for k, v in inspect(*both).items() if k != "ContainerConfig"}
compose.cli.main.main()
"""


def test_compose_1_upgrades_on_a_current_engine(host, cpu_image, tmp_path):
    needs.program("docker-compose", "apt-get install docker-compose")
    if not host.run("docker-compose", "version", "--short").stdout.startswith("1."):
        pytest.skip("this needs Compose 1")
    python = Path(shutil.which("docker-compose")).read_text().partition("\n")[0].removeprefix("#!")
    host.provide("docker-compose", f"exec {python} -c '{ON_A_CURRENT_ENGINE}' \"$@\"")
    host.provide("docker", f'[ "$1" != compose ] && exec {shutil.which("docker")} "$@"')
    (models := tmp_path / "my\u3000mo\xa0de\u200bls").mkdir()
    succeeded(host.install("--image", cpu_image, "--models", models))
    image = host.engine.docker("build", "--quiet", "-", input=f"FROM {cpu_image}\nLABEL next=yes")
    succeeded(host.again("--image", image))
    daemon = host.inspect(host.name)
    assert daemon["Image"] == image and str(models) in [mount["Destination"] for mount in daemon["Mounts"]]
    succeeded(host.again())
    assert host.inspect(host.name)["Id"] == daemon["Id"]
