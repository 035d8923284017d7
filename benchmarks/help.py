"""How soon `moebox --help` and each command's help answer: `python -m benchmarks.help`. Exits with 1 if one is late."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from appliance.cli.main import COMMANDS

AIM_SECONDS = 0.3
MOEBOX = Path(sys.executable).with_name("moebox")


def time_help(words: list[str], env: Mapping[str, str]) -> tuple[float, float]:
    """Seconds waited, and seconds of CPU."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([MOEBOX, *words], env=env, stdout=subprocess.DEVNULL, check=True)
    wait, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wait, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5, help="runs of each, of which the median is reported")
    repeat, late = parser.parse_args().repeat, []
    with tempfile.TemporaryDirectory() as bytecode:
        # pip compiles what it installs, so the first run, which does that here, is left out.
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        for words in (["--help"], *([name, "--help"] for name in COMMANDS)):
            runs = [time_help(words, env) for _ in range(1 + repeat)][1:]
            wait, cpu = map(statistics.median, zip(*runs, strict=True))
            late.append(wait >= AIM_SECONDS)
            print(f"{' '.join(words):<20}{wait:6.3f} s  ({cpu:.3f} s of CPU){f'  MISSES {AIM_SECONDS} s' * late[-1]}")
    sys.exit(any(late))


if __name__ == "__main__":
    main()
