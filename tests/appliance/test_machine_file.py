"""Machine files, and through them the YAML reader that profiles and rule files share."""

import re

import pytest

from appliance.hardware.machine_file import read_machine
from engine.errors import MoeboxError
from engine.planner.machine import Cpu, Gpu, Limits, Machine, Node
from tests.support.models import ROOT

TEXT = """\
cpu:
  model: Xeon 6430
  arch: x86_64
  sockets: 1
  flags: [avx2, fma, f16c]
nodes:
  - {cpus: 0-7, cores: 4, memory_mib: 65536, available_mib: 60000, read_gbps: 40}
driver: 550.120
gpus:
  - name: RTX 4090
    uuid: GPU-a
    compute_capability: 8.9
    memory_mib: 24564
"""
MACHINE = Machine(
    Cpu("Xeon 6430", "x86_64", 1, ("avx2", "fma", "f16c")),
    (Node("0-7", 4, 65536, 60000, 40),),
    driver="550.120",
    gpus=(Gpu("RTX 4090", "GPU-a", "8.9", 24564),),
)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "m.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_machine(tmp_path / "m.yaml")

    return read


SAVED = {
    "plain": TEXT,
    "bom and crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": TEXT.replace("\n", "\r"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16, big end first": f"\ufeff{TEXT}".encode("utf-16-be"),
    "uneven indents": re.sub(r"\n  (?=[a-z])", "\n     ", TEXT).replace("  - {", "- {"),
    "stray tabs": TEXT.replace("nodes:", "\t\n\t# a note\nnodes:"),
    "tabs after values": TEXT.replace(": ", ":\t").replace("\n", "\t\n"),
    "markers and empty keys": f"---\n{TEXT}limits:\n---\n",
    "merges": TEXT.replace("  sockets: 1", "  <<: {sockets: 1, model: other}"),
    "other spellings": TEXT.replace("x86_64", "AMD64").replace("avx2", "AVX2").replace("65536", '"65_536"'),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, way):
    assert read(SAVED[way]) == MACHINE


def test_the_manuals_example(read):
    example = re.search(r"```yaml\n(cpu:.*?)```", (ROOT / "docs/hardware.md").read_text(), re.S)[1]
    assert read(example).limits == Limits(4, 32768)


def test_flags_may_be_pasted_from_cpuinfo(read):
    flags = "fpu, sse2, ssse3, sse4_1, avx, bmi2, cx16, avx512ifma, avx512cd, avx512_vbmi2, avx512_vpopcntdq, avx2"
    assert "avx2" in read(TEXT.replace("avx2, fma", flags)).cpu.flags


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sockets", "sokets", r"line 4: 'sokets' is not a key of cpu: did you mean sockets\?"),
        ("read_gbps", "READ_GBPS", r"line 7: .* did you mean read_gbps\?"),
        ("    uuid: GPU-a\n", "", "line 10: an item of gpus has no uuid"),
        ("driver:", "nodes: []\ndriver:", "line 8: 'nodes' is given twice, first on line 6"),
        ("24564", "24GB", "line 13: memory_mib cannot be '24GB': it should be a valid integer"),
        ("gbps: 40", "gbps: nan", "line 7: read_gbps cannot be"),
        ("8.9", "sm_89", "line 12: .* write it like 8.9"),
        ("x86_64", "x86", r"line 3: .* did you mean x86"),
        ("f16c", "avx512vnni", r"line 5: .* did you mean avx512_vnni\?"),
        ("[avx2, fma, f16c]", "avx2 fma", "line 5: flags is not a list"),
        ("    uuid", "\tuuid", "line 11: this is indented with a tab"),
        (" 24564", "", "line 13: memory_mib has no value"),
        ("    uuid", "     uuid", "line 11: this is not valid YAML"),
        ("Xeon", "!!python/name:os.system", "line 2: .* is a YAML tag"),
        ("Xeon", "Xe\x1bn", r"line 2: .* is not text"),
        ("  ", "\t", "line 2: this is indented with a tab: indent it with spaces"),
        ("cpu:", "```yaml\ncpu:", "line 1: this is a code fence: remove"),
        ("24564\n", "24564\n```\n", "line 14: this is a code fence: remove"),
        ("Xeon 6430", "[Xeon]", "line 2: model is not a single value"),
        ("driver:", "limits: 4\ndriver:", "line 8: limits has no keys"),
        ("driver:", "[a]: b\ndriver:", "line 8: a key is not a single value"),
        ("[avx2, fma, f16c]", "&a [*a]", "line 5: an item of flags is not a single value"),
        ("driver:", "---\ndriver:", "line 9: a second document"),
        ("0-7", "0-999999999", "line 7: cpus cannot be"),
        ("0-7", "7-0", "cores is 4, and cpus lists 0"),
        ("0-7", '"0-7,3"', "repeats a CPU"),
        ("cores: 4", "cores: 0", "no node has any cores"),
        ("60000", "70000", "line 7: available_mib is 70000"),
        ("24564", "24564\n    free_mib: 30000", "free_mib is 30000"),
        ("    compute_capability: 8.9\n", "", "line 10: the card RTX 4090 has no compute_capability: add"),
        ("    compute_capability: 8.9\n    memory_mib: 24564\n", "", "has no compute_capability and no memory_mib"),
        ("cores: 4, memory_mib: 65536, ", "", "line 7: an item of nodes has no cores and no memory_mib"),
        ("24564", "24564\n    node: 1", "there is no node 1"),
        ("24564", "24564\n  - {name: x, uuid: GPU-a}", "line 14: two cards have the uuid"),
    ],
)
def test_a_mistake_gets_its_line(read, old, new, message):
    with pytest.raises(MoeboxError, match=message):
        read(TEXT.replace(old, new).replace("\n", "\r\n"))


REFUSED = {
    "is empty": "# nothing\n",
    "larger than 256.0 KiB": TEXT + "#" * (1 << 18),
    "nests over 16 deep": "- " * 100_000,
    "merges over 16 deep": "&a {<<: *a}",
    "over 100,000 values": "<<: [&a {<<: [&b {<<: [&c {}" + ", *c" * 99 + "]}" + ", *b" * 99 + "]}" + ", *a" * 99 + "]",
    "line 2: this is not UTF-8 text: save the file as UTF-8": TEXT.replace("Xeon", "Xéon").encode("latin-1"),
    "line 1: this is not UTF-8 text: save": TEXT.encode("utf-16-be"),
    "line 1: this is not UTF-8 text": TEXT.encode("utf-32"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_past_a_limit_is_refused(read, message):
    with pytest.raises(MoeboxError, match=message):
        read(REFUSED[message])
