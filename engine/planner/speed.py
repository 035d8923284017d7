"""Predicts speed by adding up what each op takes on its device: the longer of its reading and its arithmetic."""

import math
from collections import defaultdict
from dataclasses import dataclass

from engine.graph.caches import Recurrence
from engine.layout.sizing import cache_bytes
from engine.planner.cards import Card
from engine.planner.costs import OpCost
from engine.planner.host import OVERLAP
from engine.planner.layout import Layout
from engine.planner.numa import read_rate
from engine.planner.plan import HOST
from engine.planner.problem import Problem

SHORT_DEPTH = 64  # the tokens in the cache, for the headline figure
STEP_SECONDS, LOGIT_SECONDS = 100e-6, 1e-9  # scheduling and sampling
BARRIER_SECONDS = 0.5e-6  # after each op on the CPU, for each doubling of the threads
REPLAYED_SECONDS, LAUNCHED_SECONDS = 2e-6, 10e-6  # each op on a card, inside a CUDA graph and outside one
HAND_OFF_SECONDS = 30e-6  # each way between a card and the host, or from one card to the next
CARD_FLOAT_SHARE = 0.25  # of its matrix rate, that a card reaches in attention
REFILL_COST = 1.1  # the expert cache is filled from the memory that the CPU is reading
RING_PASSES = 3  # a streamed expert is read, written to pinned memory, and read again
DISK_RATE = 2e9
DOT_TOKENS, TILE_TOKENS = 8, 192  # the most that the CPU's kernels take in one pass over a matrix, by rows and by tiles
TASK_ROWS = 8  # of a row-wise op

MEMORY, UNPACKING, ARITHMETIC = "RAM bandwidth", "the CPU's decoding of weights", "the CPU's arithmetic"
VRAM, CARD_ARITHMETIC, LINK = "VRAM bandwidth", "the GPU's arithmetic", "sending experts over PCIe"
DISK, HAND_OFFS, OVERHEAD = "reading from disk", "hand-offs between devices", "the fixed cost of a step"


@dataclass(frozen=True)
class Rate:
    tokens_a_second: float
    bottleneck: str
    bottleneck_share: float  # of the time


def hit_rate(held_share: float, token_share: float) -> float:
    """Assumed of a recency cache: the root of the share that it holds, or less if one token's experts overflow it."""
    return max(held_share, math.sqrt(held_share) * min(1.0, held_share / token_share))


def decode_rate(problem: Problem, layout: Layout, depth: int = SHORT_DEPTH) -> Rate:
    """Of one request, with `depth` tokens in its cache."""
    return _Step(problem, layout, tokens=1, depth=depth, decodes=True).rate()


def draft_cost(problem: Problem, layout: Layout) -> float:
    """What each drafted token adds to a decode step, as a share of it."""
    if not (drafts := layout.sizing.draft_tokens):
        return 0.0
    checking = _Step(problem, layout, tokens=1 + drafts, depth=SHORT_DEPTH, decodes=True).rate().tokens_a_second
    return round(((1 + drafts) * decode_rate(problem, layout).tokens_a_second / checking - 1) / drafts, 2)


def prefill_rate(problem: Problem, layout: Layout) -> Rate:
    """Of a prompt that fills one step."""
    tokens = min(layout.sizing.chunk_size, layout.sizing.context)
    return _Step(problem, layout, tokens=tokens, depth=0, decodes=False).rate()


class _Step:
    def __init__(self, problem: Problem, layout: Layout, tokens: int, depth: int, *, decodes: bool) -> None:
        self._problem, self._host, self._layout = problem, problem.host, layout
        self._tokens, self._depth, self._decodes = tokens, depth, decodes
        replayed = decodes and problem.settings.cuda_graph is not False
        self._launch_seconds = REPLAYED_SECONDS if replayed else LAUNCHED_SECONDS
        self._read_rate = read_rate(problem.host, layout.host_weights, layout.residence)
        self._barrier_seconds = BARRIER_SECONDS * math.log2(problem.host.threads.count)
        self._seconds: dict[str, float] = defaultdict(float)
        self._idle = 0.0  # how long a card would wait for the host's experts

    def rate(self) -> Rate:
        cards = {card.device: card for card in self._layout.cards}
        self._spend(STEP_SECONDS + LOGIT_SECONDS * self._problem.footprint.vocab_size, OVERHEAD)
        on_host = self._layout.devices.count(HOST)
        on_cards = len(self._layout.devices) - on_host
        self._spend(on_host * self._barrier_seconds + on_cards * self._launch_seconds, OVERHEAD)
        before = HOST
        timed: dict[tuple[str, str], tuple[float, str]] = {}
        for cost, device in zip(self._problem.costs, self._layout.devices, strict=True):
            if device != before:
                self._spend(HAND_OFF_SECONDS, HAND_OFFS)
            if cost.experts and device == HOST and before != HOST:
                self._share_experts(cost, cards[before])
            else:
                if (key := (cost.work, device)) not in timed:
                    timed[key] = self._on_host(cost, 1.0) if device == HOST else self._on_card(cost, cards[device], 1.0)
                seconds, cause = timed[key]
                overlapped = self._idle if cost.beside_experts and device != HOST else 0.0
                self._spend(seconds - overlapped if seconds > overlapped else 0.0, cause)
            if cost.kept:
                self._idle = 0.0
            before = device
        total = sum(self._seconds.values())
        seconds, cause = max((seconds, cause) for cause, seconds in self._seconds.items())
        return Rate(self._tokens / total, cause, seconds / total)

    def _share_experts(self, cost: OpCost, card: Card) -> None:
        """The card runs the experts that it holds while the host runs the rest, or sends them."""
        held = self._layout.cached_share(card.device)
        if self._layout.sizing.streams and not self._decodes and self._rows(cost) > 1:
            sent = (1 - held) * cost.read_bytes
            sending = max((sent / card.link_rate, LINK), (RING_PASSES * sent / self._read_rate, MEMORY))
            self._spend(*max(sending, self._on_card(cost, card, 1.0), self._on_disk(cost, sent)))
            return
        hits = hit_rate(held, cost.token_share) if self._decodes else held
        missed = min((1 - hits) * REFILL_COST, 1 - held)  # where refills cost more than they save, there are none
        on_host, on_card = self._on_host(cost, missed), self._on_card(cost, card, hits)
        self._spend(*max(on_host, on_card))
        self._idle = max(0.0, on_host[0] - on_card[0])

    def _on_host(self, cost: OpCost, part: float) -> tuple[float, str]:
        touched = part * self._touched(cost)
        nbytes = touched * cost.read_bytes
        fetching, (unpacking, products) = nbytes / self._read_rate, self._weight_seconds(cost, touched)
        overlapped = (fetching**OVERLAP + (unpacking + products) ** OVERLAP) ** (1 / OVERLAP)
        cause = max((fetching, MEMORY), (unpacking, UNPACKING), (products, ARITHMETIC))[1]
        reading = max((overlapped, cause), self._on_disk(cost, nbytes))
        cores, paces, rows = self._host.cores, self._host.paces, self._rows(cost)
        cached_bytes, attention_ops = self._attention(cost)
        attending = max((cached_bytes / self._read_rate, MEMORY), (attention_ops / paces.attention / cores, ARITHMETIC))
        working = min(cores, math.ceil(rows / TASK_ROWS)) if cost.row_wise else cores
        activations = part * rows * cost.values / paces.values / working
        return reading[0] + attending[0] + activations, max(reading, attending, (activations, ARITHMETIC))[1]

    def _weight_seconds(self, cost: OpCost, touched: float) -> tuple[float, float]:
        """A few tokens are multiplied as the weights are decoded. More need tiles, which are multiplied afterwards."""
        tokens = self._rows(cost) * cost.token_share / self._touched(cost)  # of each matrix that is read
        unpacking = products = 0.0
        for kind, count in () if cost.row_wise else cost.types:
            pace, weights = self._host.paces.types[kind], touched * count / self._host.cores
            if tokens <= DOT_TOKENS:
                unpacking += weights / pace.decode
                products += 2 * (tokens - 1) * weights / pace.multiply
            else:
                unpacking += math.ceil(tokens / TILE_TOKENS) * weights / pace.unpack
                products += 2 * tokens * weights / pace.multiply
        return unpacking, products

    def _on_card(self, cost: OpCost, card: Card, part: float) -> tuple[float, str]:
        cached_bytes, attention_ops = self._attention(cost)
        nbytes = part * self._touched(cost) * cost.read_bytes + cached_bytes
        ops = part * self._product_ops(cost) + attention_ops / CARD_FLOAT_SHARE
        return max((nbytes / card.read_rate, VRAM), (ops / card.compute_rate, CARD_ARITHMETIC))

    def _on_disk(self, cost: OpCost, nbytes: float) -> tuple[float, str]:
        if self._layout.residence != "disk":
            return 0.0, DISK
        sizes = self._layout.sizes[HOST]
        held = (sizes["weights"] + sizes["experts"]) / self._layout.host_weights
        if cost.experts:
            held = hit_rate(held, cost.token_share) if self._decodes else held
        elif sizes["experts"]:  # what every token reads is the last to be dropped
            held = 1.0
        return nbytes * (1 - held) / DISK_RATE, DISK

    def _attention(self, cost: OpCost) -> tuple[float, float]:
        """The bytes of cache that it reads, and its operations."""
        operations = cost.decode_ops if self._decodes else cost.prefill_ops
        if isinstance(cost.kept, Recurrence):
            return 2 * cost.kept.slot_bytes, self._tokens * operations
        if not cost.kept:
            return 0.0, 0.0
        seen = min(cost.window, self._depth + self._tokens / 2)
        return seen * cache_bytes(cost.kept, self._layout.sizing.cache_type), self._rows(cost) * seen * operations

    def _rows(self, cost: OpCost) -> int:
        return 1 if cost.per_output and not self._decodes else self._tokens

    def _touched(self, cost: OpCost) -> float:
        return cost.touched(self._rows(cost))

    def _product_ops(self, cost: OpCost) -> float:
        return 2 * self._rows(cost) * cost.token_share * cost.weights

    def _spend(self, seconds: float, cause: str) -> None:
        self._seconds[cause] += seconds
