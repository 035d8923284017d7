"""An owner's stop holds until the owner starts or unloads the model."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from appliance.store import Store
from tests.support import fake_worker
from tests.support.daemon import running_daemon, wait_for
from tests.support.surface import RELEASES

NAME, MODEL = "held", "/api/v1/models/held"


def ask(daemon, **options):
    return daemon.http.post("/v1/completions", json={"model": NAME}, **options)


def pull(http, path):
    job = http.post("/api/v1/models", json={"source": str(path), "name": NAME}).json()
    wait_for(lambda: http.get(f"/api/v1/jobs/{job['id']}").json()["state"] == "done")


@pytest.fixture
def daemon(fake_daemon, gguf_file, tmp_path):
    pull(fake_daemon.http, shutil.copy(gguf_file, tmp_path))
    yield fake_daemon
    fake_daemon.http.delete(MODEL)


@pytest.mark.parametrize("way_back", ["start", "unload"])
def test_no_key_loads_a_model_that_its_owner_stopped(daemon, way_back):
    http = daemon.http
    guest = {"Authorization": f"Bearer {http.post('/api/v1/keys', json={'name': 'guest'}).json()['key']}"}
    try:
        assert ask(daemon, headers=guest).is_success  # it was never started, nor stopped
        assert daemon.call("stop", NAME).returncode == 0
        for refused in (ask(daemon, headers=guest), ask(daemon)):
            assert refused.status_code == 400 and f"`moebox {way_back} {NAME}`" in refused.json()["error"]["message"]
        assert http.get(MODEL).json()["state"] == "stopped"
        assert NAME not in [each["id"] for each in http.get("/v1/models").json()["data"]]
        assert f"`moebox start {NAME}`" in daemon.call("chat", NAME).stderr
        assert daemon.call(way_back, NAME).returncode == 0
        assert ask(daemon, headers=guest).is_success
        assert http.get(MODEL).json()["should_run"] == (way_back == "start")
    finally:
        http.delete("/api/v1/keys/guest")


@pytest.mark.slow
def test_a_config_files_stop_holds_through_a_restart_and_its_other_models_stay_on_demand(gguf_file, tmp_path):
    def declare(start):
        file.write_text(json.dumps({"models": [{"name": NAME, "source": str(gguf_file), "start": start}]}))
        return file

    def up(*flags):
        return running_daemon(tmp_path / "home", *flags, moebox=fake_worker.MOEBOX, **fake_worker.IMPORT_PATH)

    file = tmp_path / "moebox.yaml"
    with up("--config", declare(False)) as daemon:
        assert ask(daemon).is_success  # an export says `false` of every model that is on demand
        for start in (True, False):
            assert daemon.call("apply", declare(start)).returncode == 0
        assert ask(daemon).status_code == 400
    with up("--config", file) as daemon:
        assert ask(daemon).status_code == 400


def test_a_released_store_holds_nothing_and_a_stop_leaves_it_one_that_the_release_reads(tmp_path):
    file = shutil.copy(RELEASES / "0.1.0/home/data/moebox.db", tmp_path / "moebox.db")
    with contextlib.closing(Store(file)) as store:
        assert not any(model.is_held for model in store.models())
        store.set_stopped("tiny", is_held=True)
        store.add_model(store.model("tiny"))  # as when it is pulled again
        assert store.model("tiny").is_held
    with contextlib.closing(sqlite3.connect(file)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        assert not db.execute("SELECT should_run FROM models WHERE name = 'tiny'").fetchone()[0]
