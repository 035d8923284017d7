"""Input at a limit that the docs state is read, and one more is refused."""

import contextlib
import json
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
from tests.docs.limit_tables import UNITS
from tests.docs.pages import page
from tests.support import headers

TABLES = page("limits").text + page("model-files").text
STATED = {
    what: int(number.replace(",", "")) * UNITS.get(unit, 1)
    for what, number, unit in re.findall(r"^\| ([^|]+) \| ([\d,]+) ?(\w*) \|", TABLES, re.MULTILINE)
}
STATED["A key's name"] = int(re.search(r"A key's name may have up to (\d+)", TABLES)[1])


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
    "The product of all `{N}` repeats in one `name`": lambda n, _: rules(f"a{{{n}}}"),
    "All rules' names, with their repeats written out": lambda n, _: rules(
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
    "One of its strings, such as the chat template": lambda n, _: header(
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
