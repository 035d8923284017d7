"""A step as device data, in the layout of `kernels/step.h`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.backends.step import Segment
from engine.graph.caches import CacheGroup
from engine.graph.graph import Graph
from engine.graph.ops import Buffer

PAGE_TOKENS = 32  # as the kernels have it
HEADER_WORDS, TOKEN_WORDS, SEGMENT_WORDS = 3, 3, 5
MOST_SLOTS = 65  # in a recurrent group's table


@dataclass(frozen=True)
class Shape:
    """All that a step's launches depend on. They serve any step with at most this many tokens and outputs."""

    tokens: int
    outputs: int

    def rows(self, buffer: Buffer) -> int:
        return self.outputs if buffer.per_output else self.tokens

    @property
    def outputs_at(self) -> int:
        """The word at which the outputs' rows are listed, after the header and the tokens."""
        return HEADER_WORDS + TOKEN_WORDS * self.tokens

    @property
    def segments_at(self) -> int:
        return self.outputs_at + self.outputs


def pack(segments: Sequence[Segment], shape: Shape, groups: Sequence[CacheGroup]) -> NDArray[np.int32]:
    tokens: list[int] = []
    outputs: list[int] = []
    records: list[int] = []
    tables: list[int] = []
    tables_at, row = shape.segments_at + SEGMENT_WORDS * len(segments), 0
    for index, segment in enumerate(segments):
        count = len(segment.tokens)
        for position, token in enumerate(segment.tokens, segment.start):
            tokens += token, position, index
        records += row, count, segment.start, segment.outputs, tables_at + len(tables)
        row += count
        outputs += range(row - segment.outputs, row)

        used = -(-(segment.start + count) // PAGE_TOKENS)
        listed = len(tables)
        tables += [0] * (len(groups) + 1)
        for number, (group, table) in enumerate(zip(groups, segment.pages, strict=True)):
            tables[listed + number] = tables_at + len(tables)
            tables += table if group.kind == "recurrent" else table[:used]
        tables[listed + len(groups)] = tables_at + len(tables)
    if row > shape.tokens or len(outputs) > shape.outputs:
        raise ValueError(f"{row} tokens and {len(outputs)} outputs do not fit in {shape}")
    header = [row, len(outputs), len(segments)]
    tokens += [0, 0, -1] * (shape.tokens - row)
    outputs += [0] * (shape.outputs - len(outputs))
    return np.array(header + tokens + outputs + records + tables, np.int32)


def step_bytes(graph: Graph, max_tokens: int, max_outputs: int, max_batch: int, context: int) -> int:
    tables = sum(1 + (MOST_SLOTS if each.kind == "recurrent" else -(-context // PAGE_TOKENS)) for each in graph.groups)
    return 4 * (Shape(max_tokens, max_outputs).segments_at + max_batch * (SEGMENT_WORDS + 1 + tables))
