"""How many tokens a worker is built for: in a request, in its cache and in a step."""

from dataclasses import dataclass, replace

from engine.errors import MoeboxError
from engine.graph.caches import Cache, CacheGroup, Recurrence
from engine.graph.graph import Graph
from engine.planner.plan import Plan, cache_bytes
from engine.settings import CacheType, Settings
from engine.units import round_up

PAGE_TOKENS = 32
DEFAULT_CONTEXT = 32768
LEAST_CONTEXT = 2048  # the planner does not shorten the context below this by itself
DEFAULT_BATCH = 4
DEFAULT_CHUNK = 512
DRAFT_TOKENS = 7  # in a step, for all its replies together
RECURRENT_DRAFT_TOKENS = 3  # each takes a slot of the recurrent state
REPLY_SLOTS = 3  # in one step, a sequence may read a checkpoint, write another, and write its own state


@dataclass(frozen=True)
class Sizing:
    context: int
    cache_tokens: int
    cache_type: CacheType
    max_batch: int
    chunk_size: int
    max_outputs: int
    draft_tokens: int
    groups: tuple[CacheGroup, ...]
    streams: bool = False  # whether a long prompt sends the host's experts through the cards

    def pages(self, group: CacheGroup) -> int:
        """A pool that forgets holds what every running sequence can need at once. Checkpoints take what is idle."""
        whole = self.cache_tokens // PAGE_TOKENS
        if group.kind == "recurrent":
            return REPLY_SLOTS * self.max_batch + self.draft_tokens
        if not group.window:
            return whole
        # A window straddles a page at each end, and drafts may open one more.
        running = self.max_batch * (-(-min(group.window, self.context) // PAGE_TOKENS) + 2)
        return max(running, min(2 * running, whole)) + -(-self.chunk_size // PAGE_TOKENS)

    def pool_bytes(self, kept: Cache | Recurrence) -> int:
        return page_bytes(kept, self.cache_type) * self.pages(self.groups[kept.group])

    def shortened(self, tokens: int) -> "Sizing":
        return replace(self, context=min(self.context, tokens), cache_tokens=round_up(tokens, PAGE_TOKENS))


def page_bytes(kept: Cache | Recurrence, cache_type: CacheType) -> int:
    return PAGE_TOKENS * cache_bytes(kept, cache_type) if isinstance(kept, Cache) else kept.slot_bytes


def sizing_of(plan: Plan) -> Sizing:
    return Sizing(
        context=plan.context,
        cache_tokens=plan.cache_tokens,
        cache_type=plan.cache_type,
        max_batch=plan.max_batch,
        chunk_size=plan.chunk_size,
        max_outputs=plan.max_outputs,
        draft_tokens=plan.draft_tokens,
        groups=plan.cache_groups,
        streams=plan.streaming_tokens is not None,
    )


def wanted_sizing(graph: Graph, settings: Settings, outputs: int) -> Sizing:
    """What the settings ask for, and the defaults for the rest, whatever the memory."""
    max_batch = settings.max_batch or min(DEFAULT_BATCH, settings.chunk_size or DEFAULT_BATCH)
    chunk_size = settings.chunk_size or DEFAULT_CHUNK
    if chunk_size < max_batch:
        raise MoeboxError(
            f"a step of {chunk_size} tokens cannot hold a token for each of {max_batch} requests",
            f"raise --chunk-size to {max_batch}, or lower --max-batch",
        )
    context = settings.context or min(graph.context_length, settings.cache_tokens or DEFAULT_CONTEXT)
    if settings.cache_tokens and settings.cache_tokens < context:
        raise MoeboxError(
            f"a cache of {settings.cache_tokens:,} tokens cannot hold one request of {context:,}",
            f"raise --cache-tokens to {context}, or lower --context",
        )
    drafts = RECURRENT_DRAFT_TOKENS if graph.recurrences else DRAFT_TOKENS
    drafts = 0 if settings.speculate is False else min(drafts, chunk_size - 1)
    return Sizing(
        context=context,
        cache_tokens=round_up(settings.cache_tokens or context, PAGE_TOKENS),
        cache_type=settings.cache_type or "f16",
        max_batch=max_batch,
        chunk_size=chunk_size,
        max_outputs=min(chunk_size, max(max_batch + drafts, outputs)),
        draft_tokens=drafts,
        groups=graph.groups,
    )
