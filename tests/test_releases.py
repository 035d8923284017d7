"""This version keeps the promises of each release in fixtures/releases/. `make release-fixtures` adds one."""

import json
from importlib.metadata import version

import jsonschema
import pytest

from tests.support import surface
from tests.support.compatibility import input_breaks, openapi_breaks
from tests.support.daemon import running_daemon
from tests.support.models import tiny_gguf

RELEASES = sorted(folder.name for folder in surface.RELEASES.iterdir())
MACHINE = surface.RELEASES.parent / "machines/xeon6430-4090d.yaml"

each_release = pytest.mark.parametrize("release", RELEASES)


def fixture(name, release="0.1.0"):
    return json.loads((surface.RELEASES / release / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with running_daemon(tmp_path_factory.mktemp("home")) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def reports(daemon, tmp_path_factory):
    model, folder = tiny_gguf("granitemoe", "Q8_0"), tmp_path_factory.mktemp("reports")
    (text := folder / "text").write_text("Each token reads only a few of the experts.\n" * 20)
    assert daemon.call("pull", model).returncode == 0
    done = {
        "ls": daemon.call("ls", "--json"),
        "plan": daemon.call("plan", model, "--hardware", MACHINE, "--json"),
        "bench": daemon.cli("bench", model, "--prompt", 8, "--generate", 4, "--repeat", 1, "--json"),
        "perplexity": daemon.cli("perplexity", model, text, "--window", 32, "--chunks", 1, "--json"),
    }
    assert [each.stderr for each in done.values() if each.returncode] == []
    return {name: json.loads(each.stdout) for name, each in done.items()}


def test_this_version_has_its_fixtures():
    assert version("moebox") in RELEASES, "run `make release-fixtures`"


@each_release
def test_the_control_api(release, daemon):
    assert openapi_breaks(fixture("openapi", release), surface.openapi(daemon)) == []


@each_release
def test_the_commands_and_their_flags(release):
    assert input_breaks(fixture("cli", release), surface.commands()) == []


@each_release
def test_the_settings_and_the_config_file(release):
    assert input_breaks(fixture("settings", release), surface.settings()) == []


@each_release
def test_what_commands_print_as_json(release, reports):
    assert reports["ls"] and reports["plan"]["gpus"]  # an empty list would pass any schema
    for name, schema in fixture("reports", release).items():
        jsonschema.validate(reports[name], schema)


def edited(document, path, value):
    """The keys of a path have spaces between them. None removes the last, and a function is given its value."""
    *parents, last = path.split()
    place = document
    for key in parents:
        place = place[int(key) if isinstance(place, list) else key]
    if value is None:
        del place[last]
    else:
        place[last] = value(place[last]) if callable(value) else value
    return document


def renamed(old, new):
    return lambda mapping: {new if key == old else key: value for key, value in mapping.items()}


def plus(*entries):
    return lambda listed: [*listed, *entries]


TEXT = {"type": "string"}
VIEW, PULL = "components schemas ModelView", "components schemas PullRequest"
QUERY = "paths /api/v1/search get parameters"
UP, SETTINGS = "properties up properties", "$defs Settings properties"


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("openapi", "paths /api/v1/machine", None, "GET /api/v1/machine is gone"),
        ("openapi", "paths /api/v1/models post", None, "POST /api/v1/models is gone"),
        ("openapi", "paths /api/v1/models get responses", renamed("200", "201"), "200 is gone"),
        ("openapi", f"{VIEW} properties", renamed("size_bytes", "size"), "size_bytes is gone"),
        ("openapi", f"{VIEW} properties size_bytes", TEXT, "size_bytes has another type"),
        ("openapi", f"{VIEW} properties name type", ["string", "null"], "name has another type"),
        ("openapi", f"{VIEW} properties state enum", lambda states: states[1:], "state has lost the value"),
        ("openapi", f"{VIEW} required", [], "name may now be absent"),
        ("openapi", f"{PULL} required", plus("name"), "name is newly required"),
        ("openapi", f"{PULL} properties name", {"type": "integer"}, "name has another type"),
        ("openapi", f"{PULL} properties source maxLength", 10, "source has a narrower maxLength"),
        ("openapi", QUERY, plus({"in": "query", "name": "x", "schema": TEXT, "required": True}), "newly required"),
        ("openapi", f"{QUERY} 0 name", "words", "query:q is gone"),
        ("openapi", "paths /api/v1/more", {"get": {}}, None),
        ("openapi", f"{VIEW} properties more", TEXT, None),
        ("openapi", f"{VIEW} properties state enum", plus("paused"), None),
        ("openapi", f"{PULL} properties more", TEXT, None),
        ("openapi", QUERY, plus({"in": "query", "name": "x", "schema": TEXT}), None),
        ("cli", "properties", renamed("ls", "list"), "ls is gone"),
        ("cli", "properties logs properties -f", None, "logs -f is gone"),
        ("cli", "properties serve properties --cpu_infer", None, "serve --cpu_infer is gone"),
        ("cli", "properties up required", plus("--config"), "up --config is newly required"),
        ("cli", "properties ls properties --json type", "string", "ls --json has another type"),
        ("cli", "properties serve properties --port default", 80, "serve --port has another default"),
        ("cli", f"{UP} --runtime anyOf 0 enum", ["auto", "docker"], "has lost the value 'process'"),
        ("cli", f"{UP} --port anyOf 0 minimum", 1, "up --port has a narrower minimum"),
        ("cli", f"{UP} --more", TEXT, None),
        ("cli", f"{UP} --runtime anyOf 0 enum", plus("podman"), None),
        ("cli", "properties start required", [], None),
        ("settings", SETTINGS, renamed("max_batch", "batch"), "model max_batch is gone"),
        ("settings", f"{SETTINGS} temperature anyOf 0 type", "integer", "temperature has another type"),
        ("settings", "$defs ModelEntry required", plus("name"), "config file models * name is newly required"),
        ("settings", "properties variables properties hf_token const", "TOKEN", "has lost the value 'HF_TOKEN'"),
        ("settings", f"{SETTINGS} context anyOf 0 maximum", 1 << 30, None),
    ],
)
def test_a_break_is_caught_and_an_addition_passes(name, path, value, words):
    compare = openapi_breaks if name == "openapi" else input_breaks
    found = compare(fixture(name), edited(fixture(name), path, value))
    assert any(words in each for each in found) if words else not found, found


@pytest.mark.parametrize(("path", "value"), [("host_mib", None), ("fits", "yes"), ("gpus 0 used_mib", None)])
def test_a_break_of_a_report_is_caught(reports, path, value):
    plan = edited(json.loads(json.dumps(reports["plan"])), path, value)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(plan, fixture("reports")["plan"])
