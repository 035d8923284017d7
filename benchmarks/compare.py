"""Runs Moebox and its peers in turn on one file with the same threads, and prints medians and ratios.

    python -m benchmarks.compare MODEL.gguf --threads 2
    python -m benchmarks.compare MODEL.gguf --threads 2 --llama-bench "ik=/path/to/llama-bench -rtr 1"

Peers must be installed already. Speeds on a shared machine drift, so only a ratio from one run means anything.
"""

import argparse
import importlib.util
import json
import os
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.settling import settle

Figures = dict[str, Any]
Engine = tuple[str, Callable[[], Figures]]

MOEBOX = "moebox"
RATES = ("prefill_tps", "decode_tps")
WORKLOAD = {"prompt": 512, "generate": 64, "depth": 0, "batch": 1, "repeat": 1}


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    except OSError as error:
        raise SystemExit(f"cannot run {words[0]} ({error.strerror})") from error
    if done.returncode:
        raise SystemExit(f"{shlex.join(words)} failed:\n{done.stderr[-2000:]}")
    return done


def run_json(*command: object) -> Any:
    return json.loads(run(*command).stdout)


def llama_bench(command: str, options: argparse.Namespace) -> Figures:
    program = shlex.split(command)
    work = ["-p", options.prompt, "-n", options.generate, *(["-d", options.depth] if options.depth else [])]
    if options.depth and " -gp " in run(program[0], "--help").stdout:  # ik_llama.cpp's way, for decode alone
        work = ["-p", 0, "-n", 0, "-gp", f"{options.depth},{options.generate}"]
    rows = run_json(*program, "-m", options.model, "-t", options.threads, "-r", options.repeat, "-o", "json", *work)
    rates = {RATES[bool(row["n_gen"])]: statistics.median(row["samples_ts"]) for row in rows}
    return rates | {"version": rows[0]["build_commit"]}


def batched_bench(command: str, options: argparse.Namespace) -> Figures:
    """As released, it feeds every stream token 0, so they wake the same experts. Give it random tokens to be fair."""
    work = ["-npp", options.depth or 1, "-ntg", options.generate, "-npl", options.batch]
    context = options.batch * (options.depth + options.generate + 256)
    done = run(*shlex.split(command), "-m", options.model, "-t", options.threads, "-c", context, *work)
    heads, *_, cells = (
        [cell.strip() for cell in line.split("|")]
        for line in (done.stderr + done.stdout).splitlines()
        if line[:1] == "|"
    )
    return {"decode_tps": float(cells[heads.index("S_TG t/s")])}


def engines(options: argparse.Namespace) -> Iterator[Engine]:
    shared = [options.model, *(f"--{name}={getattr(options, name)}" for name in (*WORKLOAD, "threads"))]
    yield MOEBOX, lambda: run_json(sys.executable, "-m", "appliance", "bench", *shared, "--json")
    if options.batch > 1:
        yield (
            "moebox, one stream",
            lambda: run_json(sys.executable, "-m", "appliance", "bench", *shared, "--batch=1", "--json"),
        )

    def binding(flash: int) -> Callable[[], Figures]:
        script = Path(__file__).with_name("llama_cpp_peer.py")
        return lambda: run_json(options.llama_cpp_python, script, *shared, f"--flash-attention={flash}")

    def program(command: str) -> Callable[[], Figures]:
        return lambda: (batched_bench if options.batch > 1 else llama_bench)(command, options)

    if options.llama_cpp_python:
        yield "llama.cpp", binding(0)
        yield "llama.cpp, flash attention", binding(1)
    for peer in options.llama_bench:
        name, _, command = peer.partition("=")
        yield name, program(command)


def report(results: dict[str, list[Figures]]) -> str:
    def median(name: str, field: str) -> float:
        return statistics.median(figures.get(field) or 0.0 for figures in results[name])

    rates = [field for field in RATES if median(MOEBOX, field)]
    lines = [f"{'':40}" + "".join(f"{field:>28}{'Moebox/peer':>13}" for field in rates)]
    for name, rounds in results.items():
        line = f"{name} {rounds[0].get('version', '')}".ljust(40)
        for field in rates:
            values = [figures[field] for figures in rounds]
            line += f"{median(name, field):.1f} ({min(values):.1f} to {max(values):.1f})".rjust(28)
            line += " " * 13 if name == MOEBOX else f"{median(MOEBOX, field) / median(name, field):13.2f}"
        lines.append(line.rstrip())
    if "decode_tps" in rates:
        used, limit = median(MOEBOX, "decode_gbps"), median(MOEBOX, "read_gbps")
        lines.append(f"Moebox decodes at {used:.1f} GB/s, {used / limit:.0%} of the measured {limit:.1f} GB/s.")
        lines.append(f"Python takes {median(MOEBOX, 'python_share'):.1%} of a decode step.")
    lines.append(f"Its peak memory is {max(figures['peak_rss_mib'] for figures in results[MOEBOX]):,} MiB.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    for name, default in WORKLOAD.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"as in `moebox bench` (default {default})")
    parser.add_argument(
        "--llama-cpp-python",
        metavar="PYTHON",
        default=sys.executable if importlib.util.find_spec("llama_cpp") else None,
        help="a Python that has the llama-cpp-python package (default: this one, if it has; empty for none)",
    )
    parser.add_argument(
        "--llama-bench",
        metavar="NAME=COMMAND",
        action="append",
        default=[],
        help="a llama-bench program and its flags; with --batch, llama-batched-bench",
    )
    options = parser.parse_args()
    if not options.llama_cpp_python and not options.llama_bench:
        parser.error("there is no peer: run `make peer`, or give --llama-cpp-python or --llama-bench")
    if not all(all(peer.partition("=")) for peer in options.llama_bench) or options.rounds < 1:
        parser.error("--llama-bench takes NAME=COMMAND, and --rounds takes 1 or more")
    if options.llama_bench and options.prompt and (options.batch > 1 or options.depth):
        parser.error("with --batch or --depth, only decode is compared with such a program, so give --prompt 0")

    # Or the result would hang on what last read the file: only a load by Moebox asks for it in huge pages.
    if options.model.is_file():
        with options.model.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    order = list(engines(options))
    results: dict[str, list[Figures]] = {name: [] for name, _ in order}
    for index in range(options.rounds):
        print(f"round {index + 1} of {options.rounds}", file=sys.stderr)
        for name, measure in order:
            settle()
            results[name].append(measure())
        order.append(order.pop(0))  # so that no engine is always first
    print(report(results))


if __name__ == "__main__":
    main()
