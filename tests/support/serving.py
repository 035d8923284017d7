"""Plans, backends and clients for the tests of the scheduler and the server."""

import contextlib
import json
import socket
import subprocess
import time

import httpx
import numpy as np

from engine.families import build_graph
from engine.modelfile.model import open_model
from engine.planner.machine import Cpu, Machine, Node, Profile
from engine.planner.planner import plan_model
from engine.settings import Settings

MACHINE = Machine(Cpu("any", "x86_64", 1, ()), (Node("0", 1, 8192, 8192),))


def planned(path, **settings):
    """The model, its Graph, and a Plan for one portable thread."""
    model = open_model(path)
    graph = build_graph(model)
    return model, graph, plan_model(graph, MACHINE, Profile("portable", ("portable",)), Settings(**settings))


def certain(tokens, vocabulary=512):
    """Rows of logits that leave no choice."""
    logits = np.zeros((len(tokens), vocabulary), np.float32)
    logits[range(len(tokens)), tokens] = 100
    return logits


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def status_of(client, path):
    """None while nothing listens."""
    with contextlib.suppress(httpx.TransportError):
        return client.get(path).status_code
    return None


def chunks_of(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def child(*command, **options):
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()
