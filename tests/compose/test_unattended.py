"""An install from a config file, and its upgrades, on a real Docker engine. Each build is a thin layer on the first."""

import contextlib
import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from appliance.migrations import MIGRATIONS
from tests.support.daemon import wait_for
from tests.support.install import INSTALLER, ODD_NAME, Host, refused, succeeded

pytestmark = pytest.mark.slow

KEY = "the-laptops-key"
CONFIG = """\
daemon:
  port: {port}
  allowed_hosts: [llm.example.com]
keys:
  - {{name: admin, file: admin.key}}
  - {{name: laptop, env: LAPTOP_KEY}}
models:
  - name: smol
    source: '{source}'
    start: true
    settings: {{context: 512}}
"""
PACKAGES = "/moebox/lib/python3*/site-packages"
SERVER = "appliance/cli/daemon.py"
RUNTIME = "appliance/workers/docker/runtime.py"
ADOPTS_NOTHING = (RUNTIME, "ORDER_LABEL = 'another'")


@pytest.fixture(scope="module")
def installed(docker_engine, compose, cpu_image, hub_cache, tmp_path_factory):
    """The key's file is one that the daemon's own user could not read."""
    with Host(tmp_path_factory.mktemp("host"), docker_engine).cleared_afterwards() as host:
        (folder := host.folder / f"a: {ODD_NAME}").mkdir(mode=0o700)
        (folder / "admin.key").touch(mode=0o600)
        (folder / "admin.key").write_text("the-admin-key\n")
        (model := tmp_path_factory.mktemp("models") / "smol.gguf").hardlink_to(next(hub_cache.glob("*/blobs/*")))
        model.parent.chmod(0o755)
        host.config = folder / "moebox.yaml"
        host.config.write_text(CONFIG.format(port=host.port, source=model))
        options = ("--data", host.data, "--bin", host.bin, "--flavour", "cpu", "--image", cpu_image)
        assert "line 6: the variable LAPTOP_KEY" in refused(host.again(*options, "--config", host.config))
        assert not host.data.exists()
        printed = succeeded(host.again(*options, "--config", host.config, env={"LAPTOP_KEY": KEY}))
        assert f"{host.url}/" in printed and "the-admin-key" in printed
        yield host


def next_build(host, *edits):
    """What runs now, with one more migration and these lines of Python added."""
    edits = (("appliance/migrations.py", "MIGRATIONS += (f'CREATE TABLE later{len(MIGRATIONS)} (x);',)"), *edits)
    commands = " && ".join(f'echo "{line}" >>{file}' for file, line in edits)
    recipe = f"FROM {host.inspect(host.name)['Image']}\nUSER 0\nRUN cd {PACKAGES} && {commands}\nUSER 10001:10001"
    return host.engine.docker("build", "--quiet", "--network", "none", "-", input=recipe)


def answer(host, key=KEY):
    with openai.OpenAI(base_url=f"{host.url}/v1", api_key=key, max_retries=0) as sdk:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = sdk.chat.completions.create(model="smol", messages=messages, temperature=0, max_tokens=12)
    return reply.choices[0].message.content


def standing(host):
    """What an upgrade must keep."""
    keys = [(key["name"], key["completion_tokens"]) for key in host.api("GET", "/keys")]
    pids = [host.inspect(worker)["State"]["Pid"] for worker in host.workers()]
    return keys, pids, host.api("GET", "/settings"), host.api("GET", "/config/export")


def store_version(file):
    with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as store:
        return store.execute("PRAGMA user_version").fetchone()[0]


def test_a_config_file_alone_leads_to_a_chat_and_a_second_apply_changes_nothing(installed):
    assert "Paris" in answer(installed)
    before = standing(installed)
    assert succeeded(installed.moebox("apply", installed.config, env={"LAPTOP_KEY": KEY})) == "Nothing to change.\n"
    assert standing(installed) == before
    assert KEY not in str(installed.inspect(installed.name))


def test_an_upgrade_keeps_keys_settings_and_the_loaded_model(installed):
    made = installed.api("POST", "/keys", json={"name": "made here"})["key"]
    installed.api("PATCH", "/settings", json={"cors_origins": ["https://app.example"]})
    before, image = standing(installed), next_build(installed, ("engine/__init__.py", "# the next build"))
    assert "restart --outdated" in succeeded(installed.again("--image", image))
    assert installed.inspect(installed.name)["Image"] == image
    assert standing(installed) == before
    assert "Paris" in answer(installed, made)
    assert installed.api("GET", "/models/smol")["outdated"]
    assert store_version(installed.data / "moebox.db") == len(MIGRATIONS) + 1
    assert store_version(installed.data / f"moebox.db.v{len(MIGRATIONS)}") == len(MIGRATIONS)


@pytest.mark.parametrize(
    ("edits", "words", "is_reloaded"),
    [
        pytest.param(
            [(SERVER, "http_server = None")], "the daemon did not start", False, id="dies after its migration"
        ),
        pytest.param(
            [(RUNTIME, "DockerRuntime.start = None"), ADOPTS_NOTHING],
            "smol was serving",
            True,
            id="is healthy and cannot run a model",
            marks=pytest.mark.full,
        ),
    ],
)
def test_an_upgrade_to_a_broken_build_ends_with_the_old_one_serving(installed, edits, words, is_reloaded):
    store, old = installed.data / "moebox.db", installed.inspect(installed.name)["Image"]
    (keys, pids, *settings), version = standing(installed), store_version(store)
    said = refused(installed.again("--image", next_build(installed, *edits)))
    assert words in said and "The earlier install is running again" in said
    assert (installed.data / f"moebox.db.v{version}").exists()  # so the broken build did migrate it
    assert (installed.inspect(installed.name)["Image"], store_version(store)) == (old, version)
    kept_keys, kept_pids, *kept_settings = standing(installed)
    assert (kept_keys, kept_settings, kept_pids == pids) == (keys, settings, not is_reloaded)
    assert "Paris" in answer(installed)


def cut_short(host, image, number, when):
    """Upgrades to this image, and sends the signal to the installer and its children once `when()` is true."""
    pid_file = host.folder / "installer.pid"
    command = ("sh", "-c", 'echo $$ >"$0" && exec "$@"', pid_file, INSTALLER, "--name", host.name, "--image", image)
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(host.run, *command, start_new_session=True)
        wait_for(lambda: upgrade.done() or when(), 600)
        assert not upgrade.done(), upgrade.result().stderr
        os.killpg(int(pid_file.read_text()), number)
    return upgrade.result()


def kill_at(host, image, program, words):
    """Kills the installer as it is about to run this program with these words among its arguments."""
    real = shutil.which(program)
    host.provide(program, f'case "$*" in *"{words}"*) kill -KILL 0 ;; esac; exec {real} "$@"')
    try:
        assert host.again("--image", image, start_new_session=True).returncode == -signal.SIGKILL
    finally:
        (host.bin / program).unlink()


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_an_upgrade_that_is_interrupted_is_undone(installed, number):
    store, before = installed.data / "moebox.db", standing(installed)
    version = store_version(store)
    broken = "_catch_signals = signal.pause" if number == signal.SIGTERM else "http_server = None"
    done = cut_short(installed, next_build(installed, (SERVER, broken)), number, lambda: store_version(store) > version)
    if number == signal.SIGTERM:
        assert "this was interrupted. The earlier install is running again" in refused(done)
    else:
        assert "undone. The earlier install is running again" in installed.moebox("up").stderr
    assert (store_version(store), standing(installed)) == (version, before)


@pytest.mark.parametrize("is_killed", [False, True], ids=["undone by the installer", "undone by the command"])
def test_what_was_revoked_during_an_upgrade_stays_so_when_it_is_undone(host, cpu_image, is_killed):
    """The earlier build is as 0.1.0 was: neither its daemon nor its scripts know of revocations."""
    recipe = f"""FROM {cpu_image}
        USER 0
        RUN cd {PACKAGES} && echo 'KeyService._revoke_again = lambda _: None' >>appliance/services/keys.py
        USER 10001:10001"""
    succeeded(
        host.install("--image", old := host.engine.docker("build", "--quiet", "--network", "none", "-", input=recipe))
    )
    state = host.folder / "my config/moebox" / host.name
    with (state / "current/compose/parts/upgrade.sh").open("a") as script:
        script.write("revoke_again() { true; }\n")
    kept, lost = (host.api("POST", "/keys", json={"name": name})["key"] for name in ("kept", "lost"))
    admin = host.key

    def status(path, **asked):
        return httpx.get(f"{host.url}{path}", trust_env=False, **asked).status_code

    cookies = httpx.post(f"{host.url}/login", data={"key": admin}, trust_env=False).cookies
    assert status("/api/v1/keys", cookies=cookies) == 200
    # In place of the installer's look at the new daemon's models, the owner acts, and the look fails.
    inside = f"{shutil.which('docker')} exec {host.name} moebox keys"
    end = f"touch '{state}/next/abandoned'; kill -KILL 0" if is_killed else "exit 1"
    deeds = f"{inside} revoke lost && {inside} reset-admin && {{ {end}; }}"
    is_new = f"[ -d '{state}/next/store' ]"
    host.provide(
        "docker", f'case "$*" in *"moebox ls") {is_new} && {deeds} ;; esac; exec {shutil.which("docker")} "$@"'
    )
    done = host.again("--image", next_build(host), start_new_session=True)
    (host.bin / "docker").unlink()
    assert "The earlier install is running again" in (host.moebox("up") if is_killed else done).stderr
    assert host.inspect(host.name)["Image"] == old
    assert [status("/v1/models", headers={"x-api-key": key}) for key in (kept, lost, admin)] == [200, 401, 401]
    assert status("/api/v1/keys", cookies=cookies) == 401


def test_a_killed_upgrade_whose_daemon_serves_is_finished_with_what_was_done_since(installed):
    image = next_build(installed)
    kill_at(installed, image, "mv", "/retired")
    key = installed.api("POST", "/keys", json={"name": "made since"})["key"]
    assert "up finishes or undoes it" in installed.moebox("ls").stderr
    assert "That run is now finished" in installed.moebox("up").stderr
    assert installed.inspect(installed.name)["Image"] == image
    assert "Paris" in answer(installed, key)


@pytest.mark.full
@pytest.mark.parametrize(
    ("edits", "program", "words"),
    [
        pytest.param([], "mv", "store.new", id="with half a backup"),
        pytest.param([(SERVER, "http_server = None")], "cp", "--target-directory", id="with the store half put back"),
        pytest.param([(SERVER, "http_server = None")], "rm", "next/switching", id="at the end of undoing it"),
    ],
)
def test_an_upgrade_that_is_killed_is_undone_by_the_next_install(installed, edits, program, words):
    store, old = installed.data / "moebox.db", installed.inspect(installed.name)["Image"]
    version, before = store_version(store), standing(installed)
    kill_at(installed, next_build(installed, *edits), program, words)
    done = installed.again()
    assert "that run is now undone" in done.stderr and succeeded(done)
    assert (installed.inspect(installed.name)["Image"], store_version(store)) == (old, version)
    assert standing(installed) == before


@pytest.mark.full
def test_an_upgrade_that_is_killed_between_two_releases_keeps_its_options(installed):
    image, key = next_build(installed), installed.key
    kill_at(installed, image, "mv", f"/next {installed.folder}")
    assert key in succeeded(installed.again())
    assert installed.inspect(installed.name)["Image"] == image
