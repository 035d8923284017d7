"""`moebox bench`, `moebox perplexity` and the comparison with peers, as they are run."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import llamacpp, needs
from tests.support.engines import log_softmax
from tests.support.models import tiny_gguf

TEXT = "Each token reads only a few of the experts.\nThe router chooses them, naïve as that is. 你好\n" * 30


def run(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def figures(*arguments):
    done = run("appliance", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_bench_reports_its_figures():
    work = ["--prompt", 40, "--generate", 9, "--depth", 70, "--batch", 3, "--chunk-size", 16, "--isa", "portable"]
    speed = figures("bench", tiny_gguf("granitemoe", "Q8_0"), *work)
    assert all(speed[name] > 0 for name in ("prefill_tps", "decode_tps", "decode_gbps", "read_gbps", "peak_rss_mib"))
    assert 0 < speed["python_share"] < 1
    assert speed["isa"] == "portable"


def test_perplexity_is_that_of_llama_cpps_logits_however_the_text_was_saved(tmp_path):
    path = tiny_gguf("llama")
    tokens = llamacpp.tokenize(path, TEXT)
    windows = [tokens[start : start + 300] for start in (0, 300)]
    scores = [log_softmax(llamacpp.logits(path, each))[np.arange(150, 299), each[151:]] for each in windows]
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    found = figures("perplexity", path, tmp_path / "text", "--window", 300, "--chunks", 2)
    assert found == {"perplexity": pytest.approx(np.exp(-np.mean(scores)), rel=1e-3), "chunks": 2, "tokens": 298}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"too short", [], "a window takes 512"),
        (b"caf\xe9", [], "not UTF-8"),
        (None, [], "No such file"),
        (TEXT.encode(), ["--context", 100], "needs --context 512, not 100"),
        (b"a" * 16_000_001, [], "the limit of 16,000,000 characters"),
    ],
    ids=["short", "latin-1", "missing", "context", "long"],
)
def test_a_mistake_gets_one_message(tmp_path, content, flags, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    done = run("appliance", "perplexity", tiny_gguf("llama"), tmp_path / "text", *flags)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.slow
def test_the_comparison_prints_a_ratio_for_each_peer():
    needs.module("llama_cpp", "make peer")
    work = ["--threads", 1, "--rounds", 1, "--prompt", 16, "--generate", 4, "--depth", 8, "--batch", 2]
    done = run("benchmarks.compare", tiny_gguf("granitemoe", "Q8_0"), *work)
    assert done.returncode == 0, done.stderr
    ratios = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("llama.cpp")]
    assert len(ratios) == 2
    assert min(ratios) > 0
