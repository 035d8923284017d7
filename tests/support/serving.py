"""Plans, backends and clients for the tests of the scheduler and the server."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess

import gguf
import httpx
import numpy as np

from engine.families import build_graph
from engine.modelfile.model import open_model
from engine.planner.machine import Cpu, Machine, Node, Profile
from engine.planner.planner import plan_model
from engine.settings import Settings
from engine.text.tokenizer import Tokenizer
from tests.support.models import tiny_gguf

MACHINE = Machine(Cpu("any", "x86_64", 1, ()), (Node("0", 1, 8192, 8192),))
# Below the ports that the kernel hands out, which another test could be given before a server has started.
_PORTS = itertools.count(11_000 + os.getpid() % 200 * 100)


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


def spell(tokenizer, text):
    """One token a byte."""
    tokens = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
    return [tokens[bytes([byte])] for byte in text.encode()]


def parrot_gguf(path, text, *, for_ever=False):
    """A real model that answers anything with `text`, whose bytes must all differ. It reads "~" as NaN."""
    shutil.copy(tiny_gguf("llama"), path)
    tokenizer = Tokenizer(open_model(path).metadata)
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    for name, weight in weights.items():
        weight[:] = name.endswith("norm.weight")
    # The layers now add nothing, so the last token alone picks the next: its embedding is its place in the text.
    embedding, output, tokens = weights["token_embd.weight"], weights["output.weight"], spell(tokenizer, text)
    embedding[:, 0] = 1
    embedding[tokens] = np.eye(embedding.shape[1])[1 : len(tokens) + 1]
    embedding[spell(tokenizer, "~")] = np.nan
    output[[*tokens, tokens[0] if for_ever else 2], range(len(tokens) + 1)] = 10
    return path


def status_of(client, path):
    """None while nothing listens."""
    with contextlib.suppress(httpx.TransportError):
        return client.get(path).status_code
    return None


def chunks_of(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


@contextlib.contextmanager
def child(*command, **options):
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()
