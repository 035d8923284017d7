"""What each input costs at its usual size and at ten times that, and what each refusal costs.

`python -m benchmarks.limits MODEL.gguf TEMPLATE.jinja`. The template must take tools. Times are CPU time, with that of
child processes, so a busy machine changes them little. It fails if a cost grows much faster than its input.
"""

import argparse
import contextlib
import http.client
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.limits_inputs import Work, bad_files, bad_requests, growing
from engine.errors import MoeboxError
from engine.families import build_graph
from engine.modelfile.model import open_model
from engine.planner.machine import Cpu, Machine, Node, Profile
from engine.planner.planner import plan_model
from engine.server.http.app import create_app
from engine.server.http.listen import bind_port
from engine.server.http.server import http_server
from engine.server.loading import load_model
from engine.server.service import Service
from engine.settings import Settings

ROUNDS = 3
MOST_GROWTH = 20  # for ten times the input; a quadratic cost gives 100


def children_seconds() -> float:
    """Of those that have ended, and those that run."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = ended.ru_utime + ended.ru_stime
    for listed in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # its thread has just ended
            # Linux names a process's CPU clock so.
            seconds += sum(time.clock_gettime(~int(pid) << 3 | 2) for pid in listed.read_text().split())
    return seconds


def cost(work: Work) -> float:
    """The least of a few rounds, in milliseconds."""
    rounds = []
    for _ in range(ROUNDS):
        before = children_seconds() + time.process_time()
        work()
        rounds.append(1000 * (time.process_time() + children_seconds() - before))
    return min(rounds)


@contextlib.contextmanager
def served(model: Path, template: Path) -> Iterator[tuple[Service, int]]:
    settings = Settings(context=4096, chat_template=template.read_text())
    machine = Machine(Cpu("any", "x86_64", 1, ()), (Node("0", 1, 1 << 20, 1 << 20),))
    plan = plan_model(build_graph(open_model(model)), machine, Profile("portable", ("portable",)), settings)
    service = Service("model", plan, lambda progress: load_model(model, plan, settings, progress))
    listener = bind_port("127.0.0.1", 0)
    with http_server(create_app(service), listener), service:
        service.wait_until_ready()
        yield service, listener.getsockname()[1]


def refused_request(port: int, body: bytes, headers: dict[str, str], words: str) -> Work:
    def send() -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/chat/completions", body, headers)
            answer = json.load(connection.getresponse())
        if words not in answer.get("error", {}).get("message", ""):
            sys.exit(f"expected a refusal with {words!r}, and got {answer!r:.300}")

    return send


def refused_file(read: Callable[[], object], words: str) -> Work:
    def attempt() -> None:
        try:
            read()
        except MoeboxError as error:
            if words in error.cause:
                return
            raise
        sys.exit(f"expected a refusal with {words!r}")

    return attempt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("template", type=Path)
    arguments, steep = parser.parse_args(), []
    with served(arguments.model, arguments.template) as (service, port), tempfile.TemporaryDirectory() as folder:
        graph = build_graph(open_model(arguments.model))
        print("| Input | Usual size | Usual, ms | Ten times, ms | Growth |\n|---|---|---|---|---|")
        for name, count, unit, prepare in growing(service.require_ready()[0], graph, Path(folder)):
            usual, tenfold = cost(prepare(count)), cost(prepare(10 * count))
            print(f"| {name} | {count:,} {unit} | {usual:,.1f} | {tenfold:,.0f} | {tenfold / usual:.1f} |", flush=True)
            steep += [name] if tenfold > MOST_GROWTH * usual else []
        print("\n| Refused | ms |\n|---|---|")
        for name, body, headers, words in bad_requests():
            print(f"| {name} | {cost(refused_request(port, body, headers, words)):,.1f} |", flush=True)
        for name, read, words in bad_files(graph, Path(folder)):
            print(f"| {name} | {cost(refused_file(read, words)):,.1f} |", flush=True)
    if steep:
        sys.exit(f"these grew more than {MOST_GROWTH} times: {'; '.join(steep)}")


if __name__ == "__main__":
    main()
