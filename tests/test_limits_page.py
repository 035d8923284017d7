"""docs/limits.md states each limit as the code has it, and input at a limit passes where one more is refused."""

import contextlib
import json
import pkgutil
import re
import struct

import pytest
from gguf import GGUFValueType as Kind

from appliance.config.file import read_config
from appliance.hardware.machine_file import read_machine
from appliance.key_rules import check_key_name
from appliance.library.names import check_name
from appliance.library.refs import parse_ref
from appliance.services import keys
from appliance.settings.daemon import parse_setting
from appliance.settings.files import read_text
from appliance.settings.policy import parse_policy
from appliance.store import Store
from engine.convert import documents
from engine.errors import MoeboxError
from engine.modelfile.header import read_header
from engine.planner.rule_file import parse_rules
from engine.settings import parse_settings
from engine.yaml_file import Document, read_yaml_text
from tests.support import headers
from tests.support.models import ROOT

FIELDS, HTTP = "engine.server.protocols.fields", "engine.server.http.limits"
HEADER, RULES = "engine.modelfile.header", "engine.planner.rule_file"
CONSTANTS = {
    "The request line": f"{HTTP}:MAX_LINE_BYTES",
    "Headers": f"{HTTP}:MAX_HEADERS",
    "One header, with its name and line break": f"{HTTP}:MAX_LINE_BYTES",
    "The body": "engine.server.spec:MAX_BODY_BYTES",
    "The login form": "appliance.access.guard:MAX_LOGIN_BYTES",
    "Objects, lists and keys in a JSON body": f"{HTTP}:MAX_JSON_PARTS",
    "Nesting in JSON": "engine.text.json_text:MAX_NESTING",
    "Messages, or input items": f"{FIELDS}:MAX_MESSAGES",
    "Tools, with those in namespaces": f"{FIELDS}:MAX_TOOLS",
    "A tool's name": f"{FIELDS}:MAX_NAME_CHARS",
    "Stop strings": f"{FIELDS}:MAX_STOPS",
    "One stop string": f"{FIELDS}:MAX_STOP_CHARS",
    "Choices, `n`": "engine.server.protocols.choices:MAX_CHOICES",
    "Entries in `logit_bias`": "engine.server.protocols.choices:MAX_BIASES",
    "Alternatives beside a log-probability": f"{FIELDS}:MAX_ALTERNATIVES",
    "Nesting in any schema": "engine.text.schemas:MAX_SCHEMA_DEPTH",
    "A prompt's text, for each token of the context": "engine.server.generation.prompts:MAX_CHARS_A_TOKEN",
    "A word or a run of spaces, with byte-level BPE": "engine.text.byte_level:MAX_RUN",
    "A chat template's CPU time": "engine.text.template:MAX_SECONDS",
    "A chat template's memory": "engine.text.template:MAX_MEMORY_BYTES",
    "A chat template's output": "engine.text.template:MAX_CHARACTERS",
    "The grammar's text, with all its schemas": "engine.text.grammar:MAX_GRAMMAR_CHARS",
    "Properties of one object, or definitions": "engine.text.schemas:MAX_PROPERTIES",
    "The grammar's symbols": "engine.text.grammar:MAX_SYMBOLS",
    "Readings of one place in a reply": "engine.text.grammar:MAX_READINGS",
    "CPU time to compile a grammar that has patterns": "engine.text.grammar:MAX_PATTERN_SECONDS",
    "Requests that wait for one model, beyond `--max-batch`": "engine.scheduler.generator:MAX_WAITING",
    "Requests through the daemon, for all models": "appliance.web.gateway:MAX_RELAYS",
    "Logs that are being followed": "appliance.web.streams:MAX_FOLLOWERS",
    "Connections to the daemon": "appliance.web.server:MAX_CONNECTIONS",
    "Connections to `moebox serve`": "engine.server.http.listen:MAX_CONNECTIONS",
    "A client that sends nothing, or takes none of a waiting reply": f"{HTTP}:SILENT_CLIENT_SECONDS",
    "A YAML file": "engine.settings:MAX_YAML_CHARS",
    "Nesting in YAML, and merges inside merges": "engine.yaml_file:MAX_DEPTH",
    "Keys and values, with every alias written out": "engine.yaml_file:MAX_VALUES",
    "Rules in a rule file": f"{RULES}:MAX_RULES",
    "A rule's `name`": f"{RULES}:MAX_PATTERN_CHARS",
    "The product of a name's counted repeats, `{N}`": f"{RULES}:MAX_REPEATS",
    "All names, with their repeats written out": f"{RULES}:MAX_COMPILED_CHARS",
    "CPU time to match all names": "engine.planner.rules:MATCH_SECONDS",
    "Keys, and models, in a config file": "appliance.config.declaration:MAX_ENTRIES",
    "Nodes, and cards, in a machine file": "appliance.hardware.machine_file:MAX_GPUS",
    "Parts of a list of CPUs": "appliance.hardware.machine_file:MAX_RANGES",
    "A chat template": "engine.settings:MAX_TEMPLATE_CHARS",
    "`--prompt-file`, or a file that holds a key": "appliance.settings.files:MAX_TEXT_BYTES",
    "The text for `moebox perplexity`": "appliance.cli.measure:MAX_TEXT_CHARS",
    "A model's name or alias": "appliance.library.names:MAX_NAME_CHARS",
    "A model's aliases": "appliance.settings.policy:MAX_ALIASES",
    "A REF, or a folder's path": "appliance.library.refs:MAX_REF_CHARS",
    "A search": "appliance.library.library:MAX_SEARCH_CHARS",
    "Named keys": "appliance.services.keys:MAX_KEYS",
    "A key's name": None,  # it is part of a pattern, which is tried below
    "A key that a config file gives": "appliance.config.checks:MAX_KEY_CHARS",
    "A daemon's setting, or one entry of it": "appliance.settings.daemon:MAX_CHARS",
    "Entries in a daemon's setting": "appliance.settings.daemon:MAX_ENTRIES",
    "A GGUF header": f"{HEADER}:MAX_HEADER_BYTES",
    "Strings in its lists (tokens and merges)": f"{HEADER}:MAX_STRINGS",
    "Its keys": f"{HEADER}:MAX_KEYS",
    "Its tensors": f"{HEADER}:MAX_TENSORS",
    "A key's or a tensor's name": f"{HEADER}:MAX_NAME_BYTES",
    "A string that is used, such as the chat template": "engine.modelfile.metadata:MAX_TEXT_BYTES",
    "Layers": "engine.graph.builder:MAX_LAYERS",
    "Experts in a layer": "engine.families.feed_forward:MAX_EXPERTS",
    "Shards": "engine.modelfile.shards:MAX_SHARDS",
    "A checkpoint's JSON or template file": "engine.convert.documents:MAX_DOCUMENT_BYTES",
    "GGUF files of one repo that are compared": "appliance.library.survey:MAX_FILES",
    "Files of a repo on Hugging Face": "appliance.library.hubs.huggingface:MAX_PAGES",
    "Files of a repo on ModelScope, which cuts its list at 3,000": "appliance.library.hubs.modelscope:MAX_ENTRIES",
    "A hub's reply": "appliance.library.hubs.hub:MAX_REPLY_BYTES",
    "Files that one scan looks at": "appliance.library.scan:MAX_ENTRIES",
}
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
TABLES = (ROOT / "docs/limits.md").read_text().partition("\n## Cost")[0]
STATED = {
    what: int(number.replace(",", "")) * UNITS.get(unit, 1)
    for what, number, unit in re.findall(r"^\| ([^|]+) \| ([\d,]+) ?(\w*) \|", TABLES, re.MULTILINE)
}


def test_the_page_has_the_numbers_of_the_code():
    assert STATED.keys() == CONSTANTS.keys()
    named = {what: pkgutil.resolve_name(name) for what, name in CONSTANTS.items() if name}
    assert named == {what: STATED[what] for what in named}


def rules(*names):
    return parse_rules(json.dumps([{"match": {"name": name}, "replace": {}} for name in names]))


def header(*keys):
    data = headers.file(list(keys))
    return read_header(lambda at, length: data[at : at + length].ljust(length, b"\0"), 1 << 40, "x.gguf")


def listed(kind, count):
    """Its items are the zeros that follow."""
    return headers.key(b"a", Kind.ARRAY, struct.pack("<IQ", kind, count))


def machine(cards=0, cpus="0"):
    gpus = [{"name": "RTX", "uuid": f"GPU-{n}", "compute_capability": "8.9", "memory_mib": 9999} for n in range(cards)]
    node = {"cpus": cpus, "cores": 1, "memory_mib": 9999, "available_mib": 9999}
    cpu = {"model": "x", "arch": "x86_64", "sockets": 1, "flags": []}
    return json.dumps({"cpu": cpu, "nodes": [node], "driver": "550.120", "gpus": gpus})


def aliased(values):
    """A list, a list of 999 that is given 99 times, and single values."""
    return f"[&a [{'x,' * 999}], {'*a,' * 98} {'x,' * (values - 99_001)}]"


def models(count):
    return json.dumps({"models": [{"name": f"m{n}", "source": f"org/m{n}"} for n in range(count)]})


# Each takes a size, and a function that saves a text and gives its path.
READERS = {
    "A YAML file": lambda n, saved: read_yaml_text(saved("#" * n)),
    "Nesting in YAML, and merges inside merges": lambda n, _: Document("[" * n + "]" * n, "x", object),
    "Keys and values, with every alias written out": lambda n, _: Document(
        aliased(n), "x", tuple[tuple[str, ...] | str, ...]
    ),
    "Rules in a rule file": lambda n, _: rules(*"a" * n),
    "A rule's `name`": lambda n, _: rules("a" * n),
    "The product of a name's counted repeats, `{N}`": lambda n, _: rules(f"a{{{n}}}"),
    "All names, with their repeats written out": lambda n, _: rules(
        *["a{1024}".ljust(512, "b")] * 2, *["a"] * (n - 2**20)
    ),
    "Keys, and models, in a config file": lambda n, saved: read_config(saved(models(n))),
    "Nodes, and cards, in a machine file": lambda n, saved: read_machine(saved(machine(cards=n))),
    "Parts of a list of CPUs": lambda n, saved: read_machine(saved(machine(cpus=",".join(map(str, range(n)))))),
    "A chat template": lambda n, _: parse_settings({"chat_template": "a" * n}),
    "`--prompt-file`, or a file that holds a key": lambda n, saved: read_text(saved("a" * n), "--prompt-file"),
    "A model's name or alias": lambda n, _: check_name("a" * n),
    "A model's aliases": lambda n, _: parse_policy({"aliases": [f"a{each}" for each in range(n)]}),
    "A REF, or a folder's path": lambda n, _: parse_ref("/a.gguf".rjust(n, "/")),
    "A key's name": lambda n, _: check_key_name("a" * n),
    "A key that a config file gives": lambda n, saved: read_config(
        saved(json.dumps({"keys": [{"name": "a", "file": str(saved("k" * n, "key"))}]}))
    ),
    "A daemon's setting, or one entry of it": lambda n, _: parse_setting("hf_token", "a" * n),
    "Entries in a daemon's setting": lambda n, _: parse_setting("allowed_hosts", [f"h{each}" for each in range(n)]),
    "A GGUF header": lambda n, _: header(listed(Kind.UINT8, n - 49)),
    "Strings in its lists (tokens and merges)": lambda n, _: header(listed(Kind.STRING, n)),
    "Its keys": lambda n, _: header(*(headers.key(b"k%d" % each, Kind.UINT8, b"\0") for each in range(n))),
    "A key's or a tensor's name": lambda n, _: header(headers.key(b"k" * n, Kind.UINT8, b"\0")),
    "A string that is used, such as the chat template": lambda n, _: header(
        headers.key(b"a", Kind.STRING, headers.text(b"a" * n))
    ).metadata.text("a"),
}


@pytest.mark.parametrize("what", READERS)
def test_input_at_the_limit_is_read_and_one_more_is_refused(what, tmp_path):
    def saved(text, name="file.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    limit = STATED[what]
    READERS[what](limit, saved)
    with pytest.raises(MoeboxError) as refusal:
        READERS[what](limit + 1, saved)
    spellings = [str(limit), f"{limit:,}", *(f"{limit / size:.1f} {unit}" for unit, size in UNITS.items())]
    assert any(spelling in str(refusal.value) for spelling in spellings), f"{refusal.value!s:.300}"


def test_a_checkpoints_document_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 2)
    (file := tmp_path / "config.json").write_bytes(b"{}")
    assert documents.read_text(file) == "{}"
    file.write_bytes(b"{}\xff")
    with pytest.raises(MoeboxError, match="longer than the limit"):
        documents.read_text(file)


def test_one_key_more_than_the_limit_is_refused(home, monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 2)
    with contextlib.closing(Store(home.store_file)) as store, contextlib.closing(keys.KeyService(home, store)) as held:
        held.create("one"), held.create("two")
        with pytest.raises(MoeboxError, match="2 keys, which is the limit"):
            held.create("three")
