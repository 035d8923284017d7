"""Has this version's daemon make a whole data folder, for later versions to be tested against.

`data/` is the folder, and `answers.json` is what the control API said of it. It is made in a mount namespace with an
empty /srv, so that it holds no path of the machine. Its weights are random, and its secrets are fake.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from engine.convert.conversion import convert
from tests.support.daemon import running_daemon, wait_for
from tests.support.hub import loopback_hub
from tests.support.models import tiny_checkpoint
from tests.support.surface import RELEASES

PLACE = Path("/srv")
HOME = PLACE / "moebox"
ADMIN_KEY, DECLARED_KEY, MADE_KEY = "fake-admin-key", "fake-key-of-the-config-file", "sk-moebox-fake-key"
HALF_DONE = "example/half"
ASKED = {"model": "fast", "prompt": "Hello", "max_tokens": 4, "temperature": 0}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Small pieces, and a probe that is kept however busy the machine is.
MOEBOX = f"""
import math, pathlib, types
from appliance.cli.main import main
from appliance.hardware import probe
from appliance.library import partial
from appliance.services import keys
keys.secrets = types.SimpleNamespace(token_hex=lambda _: {MADE_KEY!r}.removeprefix(keys.PREFIX))
partial.LEAST_PIECE_BYTES, partial._BOOT_ID = 1, pathlib.Path("/srv/boot")
probe._idle_cpus = lambda _: math.inf
main()
"""
CONFIG = """
daemon:
  allowed_hosts: [llm.example.com]
keys:
  - {name: laptop, env: LAPTOP_KEY}
models:
  - name: tiny
    source: example/tiny:Q8_0
    start: true
    settings: {context: 1024, threads: 1, temperature: 0.2, gpus: none}
    policy: {aliases: [fast], pinned: true}
"""
# The routes that tell what is stored, less the fields that tell of the moment.
STORED = {
    "models": "name source path size_bytes architecture settings policy should_run",
    "keys": "name scope hint created last_used requests prompt_tokens completion_tokens",
    "settings": "values",
    "config": "file keys models origins",
    "benchmarks/tiny": "state started predicted measured",
}


def answers(daemon):
    def only(answer, fields):
        if isinstance(answer, list):
            return {each["name"]: only(each, fields) for each in answer}
        return {field: answer[field] for field in fields.split()}

    return {route: only(daemon.http.get(f"/api/v1/{route}").json(), fields) for route, fields in STORED.items()}


def use(daemon, hub, own):
    def moebox(*arguments):
        done = daemon.call(*arguments)
        assert done.returncode == 0, done.stderr

    moebox("apply", PLACE / "moebox.yaml")
    moebox("keys", "add", "grafana", "--scope", "metrics")
    moebox("config", "hf_token=hf_fake", "cors_origins=https://app.example.com")
    moebox("pull", own, "--name", "team/模型:q8")
    settings = {"cache_tokens": 4096, "ram_limit": "8GiB", "chat_template": "{{ messages[0].content }}\n'好'"}
    daemon.http.put("/api/v1/models/team/模型:q8/settings", json=settings).raise_for_status()
    moebox("policy", "team/模型:q8", "--no-on-demand", "--idle-unload", "15m", "--alias", "own")
    daemon.http.post("/api/v1/benchmarks/tiny").raise_for_status()
    wait_for(lambda: daemon.http.get("/api/v1/benchmarks/tiny").json()["state"] == "done")
    reply = daemon.http.post("/v1/completions", json=ASKED, headers={"Authorization": f"Bearer {DECLARED_KEY}"})

    half = own.stat().st_size // 2
    hub.fault = lambda first: "silence" if first >= half and list(HOME.rglob("*.part")) else None
    job = daemon.http.post("/api/v1/models", json={"source": HALF_DONE}).json()["id"]
    wait_for(lambda: daemon.http.get(f"/api/v1/jobs/{job}").json()["progress"]["done_bytes"] >= half)
    return {"reply": reply.json()["choices"][0]["text"], "routes": answers(daemon)}


def make(target):
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", PLACE], check=True)
    convert(tiny_checkpoint(PLACE / "checkpoint", "granitemoe", **SIZES), own := PLACE / "own.gguf", "Q8_0")
    HOME.mkdir()
    (HOME / "admin.key").write_text(f"{ADMIN_KEY}\n")
    (HOME / "session.key").write_text("fake-session-secret\n")
    (PLACE / "boot").write_text("an earlier boot")
    (PLACE / "moebox.yaml").write_text(CONFIG)
    with loopback_hub() as hub:
        hub.repos = {repo: {"tiny-Q8_0.gguf": own.read_bytes()} for repo in ("example/tiny", HALF_DONE)}
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "", "LAPTOP_KEY": DECLARED_KEY}
        with running_daemon(HOME, moebox=(sys.executable, "-c", MOEBOX), **env) as daemon:
            recorded = use(daemon, hub, own)
    del recorded["routes"]["settings"]["values"]["hf_endpoint"], recorded["routes"]["keys"]["admin"]["last_used"]
    shutil.copytree(HOME, target / "data", ignore=shutil.ignore_patterns("*-journal"))  # which is only reserved room
    (target / "answers.json").write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(f"Wrote a data folder to {target}")


if __name__ == "__main__":
    if (folder := RELEASES / version("moebox") / "home").exists():
        sys.exit(f"{folder} is recorded: raise the version in pyproject.toml, or delete it if it was never released")
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __spec__.name, "--inside"])
    make(folder)
