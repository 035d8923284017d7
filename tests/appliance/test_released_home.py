"""The data folder of each release, opened whole by this daemon. `make release-fixtures` adds one."""

import json
import shutil
from pathlib import Path

import pytest

from appliance.hardware.probe import ProbeResult
from tests.support.daemon import call_cli, environment, running_daemon, wait_for
from tests.support.release_home import ADMIN_KEY, ASKED, DECLARED_KEY, HALF_DONE, HOME, MADE_KEY, answers
from tests.support.surface import RELEASES

each_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)


def as_far_as(now, then):
    """Without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


@each_release
def test_a_releases_data_folder_opens_whole(release, tmp_path, hub):
    home = shutil.copytree(release / "home/data", tmp_path / "moved")
    text = (release / "home/answers.json").read_text(encoding="utf-8")
    recorded = json.loads(text.replace(f"{HOME}/", f"{home}/"))
    weights = Path(recorded["routes"]["models"]["tiny"]["path"]).read_bytes()
    hub.repos[HALF_DONE] = {"tiny-Q8_0.gguf": weights}
    (log,) = (each.read_text() for each in home.glob("logs/tiny-*"))
    with running_daemon(home, HF_TOKEN="", MODELSCOPE_ENDPOINT="") as daemon:

        def bearing(key):
            return {"headers": {"Authorization": f"Bearer {key}"}}

        assert daemon.key == ADMIN_KEY
        assert as_far_as(answers(daemon), recorded["routes"]) == recorded["routes"]
        wait_for(lambda: daemon.http.get("/api/v1/models/tiny").json()["state"] == "ready")
        reply = daemon.http.post("/v1/completions", json=ASKED, **bearing(DECLARED_KEY))
        assert reply.json()["choices"][0]["text"] == recorded["reply"]
        assert [daemon.http.get(path, **bearing(MADE_KEY)).status_code for path in ("/metrics", "/v1/models")] == [
            200,
            403,
        ]
        assert daemon.call("logs", "tiny").stdout.startswith(log)
        assert "is set by" in daemon.call("policy", "tiny", "--no-pinned").stderr

        half = wait_for(lambda: daemon.http.get("/api/v1/models/half").json().get("path"))
        assert Path(half).read_bytes() == weights and 0 < hub.asked_bytes() <= len(weights) // 2
        assert {each.authorization for each in hub.seen} == {"Bearer hf_fake"}
        assert "Traceback" not in daemon.output()
    assert [ProbeResult.model_validate_json(each.read_bytes()) for each in release.glob("home/data/probes/*")]


@pytest.mark.full
def test_what_a_damaged_store_advises_brings_the_models_back(tmp_path):
    home = shutil.copytree(
        RELEASES / "0.1.0/home/data", tmp_path / "home", ignore=shutil.ignore_patterns("config.json")
    )
    (home / "moebox.db").write_bytes(b"")
    assert f"`moebox scan {home / 'models'}`" in call_cli(environment(home), "up").stderr
    (home / "moebox.db").rename(tmp_path / "damaged.db")
    with running_daemon(home) as daemon:
        assert daemon.call("scan", home / "models").returncode == 0
        (model,) = daemon.http.get("/api/v1/models").json()
        assert daemon.http.post("/v1/completions", json=ASKED | {"model": model["name"]}).is_success
