"""Sends a long prompt's experts through a card, into one buffer while the card works from the other."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from engine.backends.cpu.weights import HostWeights
from engine.backends.cuda.device import Arena, Device, Event, Stream
from engine.backends.cuda.lowering.lower import Lowering
from engine.backends.cuda.memory import HostExperts, Table
from engine.backends.cuda.ring import Ring
from engine.graph.graph import Graph
from engine.graph.ops import Experts
from engine.layout.vram import streamed_experts, streaming_bytes


class Streamer:
    def __init__(
        self, device: Device, arena: Arena, ring: Ring, ops: Sequence[Experts], weights: HostWeights, graph: Graph
    ) -> None:
        self._ring, self._copies = ring, device.stream()
        self._table_at, *buffers = map(arena.take, streaming_bytes(graph))
        # Each with the event after which the card no longer reads it.
        self._buffers: deque[tuple[int, Event | None]] = deque((address, None) for address in buffers)
        self._experts = {op.out: HostExperts(op, weights) for op in ops}
        # One for each layer, since the host runs ahead of the card.
        tables = device.pin(len(ops) * ops[0].count * 3 * 8).view(np.uint64).reshape(len(ops), -1, 3)
        self._tables = {op.out: table for op, table in zip(ops, tables, strict=True)}

    def run(self, op: Experts, cached: Table, lowering: Lowering, stream: Stream) -> None:
        """Adds the part of every expert that is not cached. Past the break-even length, nearly all are used."""
        experts, table, few = self._experts[op.out], self._tables[op.out], streamed_experts(op)
        absent = np.flatnonzero(cached[:, 0] == 0).tolist()
        batches = [absent[first : first + few] for first in range(0, len(absent), few)]
        table[:] = 0
        for turn, batch in enumerate(batches):
            for place, expert in enumerate(batch):
                table[expert] = experts.entry(self._buffers[turn % 2][0] + place * experts.slot_bytes)
        stream.upload(self._table_at, table.view(np.uint8))
        for batch in batches:
            address, read = self._buffers.popleft()
            if read:
                self._copies.wait(read)
            transfers = (each for expert in batch for each in experts.transfers(expert, int(table[expert, 0])))
            self._ring.send(self._copies, transfers)
            stream.wait(self._copies.record())
            for work in lowering.some_experts(op, self._table_at, range(batch[0], batch[-1] + 1)):
                stream.run(work)
            self._buffers.append((address, stream.record()))
