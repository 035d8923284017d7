"""The real Claude Code, Codex and OpenCode, set up by clients.md alone, against the daemon and a scripted model.

Each runs with the daemon in a network namespace that has only loopback, where this file is the main program.
"""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import gguf
import pytest

from tests.docs.pages import ROOT, page
from tests.support import fake_worker, needs
from tests.support.daemon import running_daemon
from tests.support.models import real_gguf, tiny_gguf
from tests.support.scripted_worker import AFTER, BEFORE, FILE, OVERFLOW, REPORT

pytestmark = pytest.mark.full

PACKAGES = {"@anthropic-ai/claude-code": "2.1.358", "@openai/codex": "0.177.4", "opencode-ai": "1.19.5"}
INSTALLED = ROOT / "build/agents"
TASK = f"Mend the spelling in {FILE}."
PAGE_TOKENS = 32
QUIET = {
    **dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"), "1"),
    "npm_config_offline": "true",
}
CODEX = "codex exec --skip-git-repo-check -c analytics.enabled=false -c check_for_update_on_startup=false"


def set_up(client, home):
    """Follows the recipe, and gives the shell's lines that take a task as their last word."""
    recipes = page("clients")
    if client == "claude":
        return f"{recipes.block('sh', 'claude').strip()} --permission-mode acceptEdits --print"
    language = {"codex": "toml", "opencode": "json"}[client]
    (place,) = (span for span in recipes.spans if span.startswith("~/") and client in span)
    config = home / place.removeprefix("~/")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(recipes.block(language))
    return f"{CODEX} --sandbox workspace-write" if client == "codex" else "opencode run"


def work(folder, client, task):
    home, model = folder / "home", shutil.copy(tiny_gguf("llama"), folder / "model.gguf")
    field = gguf.GGUFReader(model, "r+").fields["llama.context_length"]
    field.parts[field.data[0]][0] = 65536
    moebox = [part.replace("fake_worker", "scripted_worker") for part in fake_worker.MOEBOX]
    with running_daemon(folder / "data", moebox=moebox, port=8470, **fake_worker.IMPORT_PATH) as daemon:
        for command in (("pull", model, "--name", "qwen"), ("start", "qwen", "--context", 65536)):
            result = daemon.call(*command)
            assert result.returncode == 0, result.stderr
        path = f"{INSTALLED}/node_modules/.bin{os.pathsep}{os.environ['PATH']}"
        env = QUIET | {"HOME": str(home), "PATH": path, "MOEBOX_API_KEY": daemon.key}
        command = ["bash", "-ec", f"{set_up(client, home)} {shlex.quote(task)}"]
        subprocess.run(command, env=env, cwd=folder / "project", stdin=subprocess.DEVNULL, timeout=240)


@pytest.fixture(scope="module")
def installed():
    npm = needs.program("npm", "apt-get install npm")
    INSTALLED.mkdir(parents=True, exist_ok=True)
    with (INSTALLED / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        manifest = INSTALLED / "package.json"
        if not manifest.exists() or json.loads(manifest.read_text()).get("dependencies") != PACKAGES:
            pinned = (f"{name}@{version}" for name, version in PACKAGES.items())
            command = [npm, "install", "--prefix", INSTALLED, "--no-audit", "--save-exact", *pinned]
            if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
                needs.missing(f"npm could not install the agents: {result.stderr}")


def session(folder, client, task):
    """What the client printed, and a record of each of its requests."""
    needs.program("ip", "apt-get install iproute2")
    # No process outlives the namespace's first.
    confined = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*confined, "true"]).returncode:
        needs.missing("this user may not make namespaces")
    for name in ("home", "project"):
        (folder / name).mkdir()
    (folder / "project" / FILE).write_text(f"{BEFORE}\n")
    record = folder / "requests.jsonl"
    env = os.environ | {"RECORD": str(record), "VOCABULARY": str(real_gguf(needs.SMOLLM, "Q8_0"))}
    inside = [sys.executable, "-m", "tests.docs.test_agents", folder, client, task]
    command = [*confined, "sh", "-c", 'ip link set lo up && "$@"', "sh", *inside]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=600)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert (folder / "project" / FILE).read_text() == f"{AFTER}\n"
    return result.stdout + result.stderr, list(map(json.loads, record.read_text().splitlines()))


@pytest.mark.parametrize("client", ["claude", "codex", "opencode"])
def test_an_agent_edits_a_file_and_its_later_turns_are_cached(installed, tmp_path, client):
    printed, requests = session(tmp_path, client, TASK)
    turns = [request for request in requests if request["has_tools"]]
    assert REPORT in printed and len(turns) == 4
    assert [request["warnings"] for request in requests] == [[]] * len(requests)
    assert BEFORE in str(turns[1]["messages"][-2:])
    for earlier, later in pairwise(turns):
        print(f"{client}: {later['cached_tokens']} of {later['prompt_tokens']} tokens were cached")
        assert later["cached_tokens"] >= 0.9 * later["prompt_tokens"]
        assert later["cached_tokens"] >= earlier["prompt_tokens"] + earlier["completion_tokens"] - 1 - PAGE_TOKENS


@pytest.mark.parametrize("client", ["claude", "opencode"])
def test_an_agent_compacts_after_an_overflow(installed, tmp_path, client):
    printed, requests = session(tmp_path, client, f"{TASK} {OVERFLOW}")
    assert any(request["is_summary"] for request in requests)
    assert REPORT in printed


def test_codex_knows_an_overflow(installed, tmp_path):
    printed, _ = session(tmp_path, "codex", f"{TASK} {OVERFLOW}")
    assert "Codex ran out of room in the model's context window" in printed


if __name__ == "__main__":
    work(Path(sys.argv[1]), *sys.argv[2:])
