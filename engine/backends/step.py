"""What the scheduler asks of a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's share of a step: a chunk of its prompt, or the token that it sampled last and any drafts."""

    tokens: Sequence[int]
    start: int  # the position of the first token; all earlier ones are in the cache
    pages: Sequence[Sequence[int]]  # a page table for each CacheGroup, which says what it holds
    outputs: int = 1  # logits are wanted for this many of the last tokens


class Backend(Protocol):
    def run(self, segments: Sequence[Segment]) -> Logits:
        """Caches the tokens and returns one row of logits for each output, in order.

        A step holds at most the plan's `max_batch` segments, `chunk_size` tokens and `max_outputs` outputs.
        The next step may overwrite the result.
        """
