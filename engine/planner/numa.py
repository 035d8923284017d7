"""Spreads one copy of the host's weights over NUMA nodes, and says how fast it is then read."""

from engine.planner.host import Host
from engine.planner.plan import Residence

REMOTE_COST = 2.5  # of reading a byte from another node, against reading it from one's own


def spread(host: Host, nbytes: int) -> list[int]:
    """Each node takes the rows that its threads read. What it has no room for goes to the nodes that have."""
    local = _local(host, nbytes)
    rooms = [node.available - held for node, held in zip(host.nodes, local, strict=True)]
    left, room = nbytes - sum(local), sum(rooms)
    return [held + left * each // max(room, 1) for held, each in zip(local, rooms, strict=True)]


def read_rate(host: Host, nbytes: int, residence: Residence) -> float:
    if residence == "arenas":
        local = sum(_local(host, nbytes)) / nbytes if nbytes else 1.0
    else:  # the kernel leaves a mapped file's pages wherever they were first read
        local = 1 / sum(1 for node in host.nodes if node.threads)
    return sum(node.read_rate for node in host.nodes) / (local + (1 - local) * REMOTE_COST)


def _local(host: Host, nbytes: int) -> list[int]:
    rate = sum(node.read_rate for node in host.nodes)
    return [min(node.available, int(nbytes * node.read_rate / rate)) for node in host.nodes]
