"""How many tokens a worker is built for: in a request, in its cache and in a step."""

from dataclasses import dataclass, replace

from engine.errors import MoeboxError
from engine.graph.graph import Graph
from engine.settings import CacheType, Settings
from engine.units import round_up

PAGE_TOKENS = 32
DEFAULT_CONTEXT = 32768
LEAST_CONTEXT = 2048  # the planner does not shorten the context below this by itself
DEFAULT_BATCH = 4
DEFAULT_CHUNK = 512


@dataclass(frozen=True)
class Sizing:
    context: int
    cache_tokens: int
    cache_type: CacheType
    max_batch: int
    chunk_size: int
    max_outputs: int
    streams: bool = False  # whether a long prompt sends the host's experts through the cards

    def shortened(self, tokens: int) -> "Sizing":
        return replace(self, context=min(self.context, tokens), cache_tokens=round_up(tokens, PAGE_TOKENS))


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
    return Sizing(
        context=context,
        cache_tokens=round_up(settings.cache_tokens or context, PAGE_TOKENS),
        cache_type=settings.cache_type or "f16",
        max_batch=max_batch,
        chunk_size=chunk_size,
        max_outputs=min(chunk_size, max(max_batch, outputs)),
    )
