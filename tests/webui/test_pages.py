"""The console's pages through Flask's test client, over the real services."""

import contextlib
import html
import re
import shutil

import pytest

import webui
from appliance.services import Services
from appliance.store import Store
from appliance.views import Failure, Progress, Status
from appliance.web.app import create_app
from appliance.workers.logs import Log
from appliance.workers.process import ProcessRuntime
from appliance.workers.supervisor import Supervisor
from engine.planner.machine import Cpu, Gpu, Limits, Machine, Node
from tests.support.daemon import wait_for
from tests.support.models import tiny_checkpoint, tiny_gguf
from tests.support.needs import GRANITE

KEY = "the-admin-key"
MARKUP = "<img src=x onerror=alert(1)>"
NAME = "team/tiny:f32"
PAGES = ("/", "/models", f"/models/{NAME}", f"/chat/{NAME}")


@pytest.fixture
def services(home, hub):
    with (
        contextlib.closing(Store(home.store_file)) as store,
        contextlib.closing(Services(home, store, ProcessRuntime(home.sockets))) as services,
    ):
        yield services


@pytest.fixture
def visitor(services):
    app = create_app(services, KEY, "secret")
    webui.register(app, services)
    client = app.test_client()
    client.environ_base["HTTP_ACCEPT"] = "text/html"
    return client


@pytest.fixture
def owner(visitor):
    visitor.post("/login", data={"key": KEY})
    return visitor


@pytest.fixture
def model_file(services, tmp_path):
    file = tmp_path / "tiny.gguf"
    shutil.copy(tiny_gguf("granitemoe"), file)
    assert finish(services, services.pull(str(file), NAME)).state == "done"
    return file


def finish(services, job):
    wait_for(lambda: services.job(job.id).state != "running")
    return services.job(job.id)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def press(client, page, label, **typed):
    """Sends the first form on a page whose button starts with `label`, as a browser would."""
    forms = re.findall(r'<form[^>]* action="([^"]*)"(.*?)</form>', client.get(page).text, re.DOTALL)
    action, form = next(each for each in forms if re.search(f"<button[^>]*>{label}", each[1]))
    fields = {name: html.unescape(value) for name, value in re.findall(r'name="(\w+)" value="([^"]*)"', form)}
    return client.post(html.unescape(action), data=fields | typed, follow_redirects=True)


def test_only_the_login_and_its_assets_are_public(visitor):
    rules = [rule for rule in visitor.application.url_map.iter_rules() if rule.endpoint.startswith("console.")]
    for rule in rules:
        if rule.endpoint not in ("console.login.form", "console.static"):
            for method in rule.methods & {"GET", "POST"}:
                assert visitor.open(re.sub("<.*>", "x", rule.rule), method=method).location == "/login", rule
    login = visitor.get("/login")
    assert "admin.key" in words(login)
    assets = set(re.findall(r'(?:src|href)="([^"]*)"', login.text))
    assert {visitor.get(asset, buffered=True).status_code for asset in assets} == {200}


def test_logging_in_and_out(visitor):
    refused = visitor.post("/login", data={"key": "a guess"})
    assert refused.status_code == 401
    assert "That is not the admin key." in words(refused)
    assert visitor.post("/login", data={"key": f"{KEY}\r\n"}).location == "/"
    assert press(visitor, "/", "Log out").request.path == "/login"
    assert visitor.get("/partials/shelves", headers={"HX-Request": "true"}).headers["HX-Redirect"] == "/login"


def test_a_wrong_address_or_a_bug_is_a_page_for_a_browser_and_json_for_the_api(owner, services, monkeypatch):
    for path in ("/nowhere", f"/start/{NAME}"):
        response = owner.get(path)
        assert response.status_code == 404 and f"There is no page at {path}." in words(response)
    monkeypatch.setattr(services, "jobs", lambda: 1 / 0)
    response = owner.get("/models")
    assert response.status_code == 500 and "met a bug in Moebox. Report it" in words(response)
    assert {owner.get(path).mimetype for path in ("/api/v1/nowhere", "/api/v1/jobs")} == {"application/problem+json"}


def test_the_machine_page_shows_limits_odd_nodes_and_unused_cards(owner, monkeypatch):
    machine = Machine(
        Cpu("Xeon Gold 6430", "x86_64", 2, ("avx2", "fma", "f16c")),
        (Node("0-31", 16, 0, 0, 41.5, 900, slow_cpus="16-31"), Node("", 0, 65536, 30720)),
        Limits(1.5, 32768),
        "550.120",
        (Gpu("RTX 4090", "GPU-a", "8.9", 24576, 16384, 4, 16, 0), Gpu("GB10", "GPU-b")),
    )
    monkeypatch.setattr("appliance.services.detect_machine", lambda: machine)
    page = words(owner.get("/"))
    for fact in (
        "Xeon Gold 6430 16 cores · 2 sockets · x86_64 Limited to 1.5 CPUs",
        "30.0 GiB available of 64.0 GiB in 2 NUMA nodes Limited to 32.0 GiB",
        "Node 1 No CPUs to use",
        "RTX 4090 GPU-a compute 8.9 PCIe 4",
        "16.0 GiB free of 24.0 GiB",
        "node 0 1008 GB/s bf16",
        "CPUs 16-31 are efficiency cores Reads 41.5 GB/s · 900 int8 GOPS",
        "GB10 GPU-b left out The driver does not report its memory.",
        "Profile avx2+ada · image cuda12",
        "GB10: left out, because the driver does not tell its compute capability",
    ):
        assert fact in page


def test_one_click_on_the_first_page_pulls_granite_and_another_cancels(owner, services, hub):
    hub.repos[GRANITE] = {"granite-Q8_0.gguf": tiny_gguf("granitemoe", "Q8_0").read_bytes()}
    hub.faults = ["stall"] * 9
    assert "<progress" in press(owner, "/", "Download").text
    wait_for(hub.stalled.is_set)
    assert [(job.source, job.state) for job in services.jobs()] == [(GRANITE, "running")]
    assert "No models yet" in words(press(owner, "/models", "Cancel"))
    assert services.jobs()[0].state == "cancelled"


def test_a_mistyped_reference_is_explained_and_kept(owner):
    response = press(owner, "/models", "Add", ref=MARKUP)
    assert response.status_code == 400
    assert "does not name a model. Use owner/repo" in words(response)
    assert f'value="{html.escape(MARKUP)}"' in response.text
    assert MARKUP not in response.text


def test_a_failed_pull_shows_its_remedy_and_can_be_tried_again(owner, services, tmp_path):
    file = tmp_path / "late.gguf"
    file.write_text("<html>")
    failure = finish(services, services.pull(str(file))).failure
    assert failure.remedy[1:] in words(owner.get("/models"))
    shutil.copy(tiny_gguf("granitemoe"), file)
    press(owner, "/models", "Try again")
    finish(services, services.jobs()[-1])
    page = words(owner.get("/models"))
    assert "late Stopped granitemoe" in page
    assert "Failed" not in page


def test_discarding_a_failed_pull_keeps_a_model_of_its_name(owner, services, model_file):
    model_file.unlink()
    for name in (NAME, "other"):
        for _ in range(2):
            assert finish(services, services.pull(str(model_file), name)).state == "failed"
        assert "Failed" not in words(press(owner, "/models", "Discard"))
    assert [model.name for model in services.models()] == [NAME]
    assert [job.state for job in services.jobs()] == ["done"]


def test_a_finished_pull_shows_the_converters_warnings(owner, services, tmp_path):
    folder = tiny_checkpoint(tmp_path / "ragged", "llama", intermediate_size=48)
    (warning,) = finish(services, services.pull(str(folder))).warnings
    assert "kept as F16" in warning and warning in words(owner.get("/models"))


def test_a_models_page_shows_its_plan_and_its_log_as_text(owner, services, home, model_file, monkeypatch):
    plan = services.plan(NAME)  # the next would quote another figure for the free memory or the load
    monkeypatch.setattr(services, "plan", lambda _: plan)
    Log(home.log_file(NAME)).note(MARKUP)
    response = owner.get(f"/models/{NAME}")
    assert MARKUP in words(response)
    assert MARKUP not in response.text
    assert all(reason in words(response) for reason in plan.reasons)


@pytest.mark.parametrize(
    ("status", "shown"),
    [
        (Status(state="loading", progress=Progress(done_bytes=1 << 20, total_bytes=4 << 20)), "1.0 MiB of 4.0 MiB"),
        (Status(state="failed", failure=Failure(cause="it ran out", remedy="add more")), "It ran out. Add more."),
        (Status(state="ready", degraded=("Q4_K runs the portable kernel",)), "Degraded. Q4_K runs the portable"),
    ],
)
def test_news_of_a_worker_is_wherever_its_model_is(owner, model_file, monkeypatch, status, shown):
    monkeypatch.setattr(Supervisor, "status", lambda self, name: status)
    for page in PAGES[1:]:
        assert shown in words(owner.get(page))


def test_a_model_whose_file_is_gone_says_so_and_can_be_removed(owner, services, model_file):
    model_file.unlink()
    assert 'role="alert"' in owner.get(f"/models/{NAME}").text
    refused = press(owner, f"/models/{NAME}", "Start")
    assert refused.status_code == 400
    assert model_file.name in words(refused)
    assert "No models yet" in words(press(owner, f"/models/{NAME}", "Remove"))
    assert owner.get(f"/models/{NAME}").status_code == 404
    assert owner.get(f"/partials/status/{NAME}", headers={"HX-Request": "true"}).headers["HX-Redirect"] == "/models"
    assert "Nothing to chat with yet" in words(owner.get("/chat"))


@pytest.mark.parametrize("page", PAGES)
def test_every_address_keeps_a_proxys_prefix_and_nothing_is_inline(owner, model_file, page):
    text = owner.get(page, base_url="http://localhost/llm/").text
    addresses = re.findall(r'\s(?:href|src|action|hx-get|data-login)="([^"#]+)"', text)
    assert {address[:5] for address in addresses} == {"/llm/"}
    for address in re.findall(r'\s(?:href|src|hx-get)="/llm([^"]+)"', text):
        assert owner.get(address, follow_redirects=True, buffered=True).status_code == 200
    assert not re.search(r"<style|\sstyle=|\son\w+=|<script(?![^>]* src=)", text)
