"""Page tables for work that has no scheduler: checks, warming up and measuring."""

from collections.abc import Sequence

from engine.planner.plan import Plan


def lone_tables(plan: Plan, length: int) -> list[Sequence[int]]:
    """The page tables of a sequence that has the cache to itself. A windowed pool is used as a ring."""
    pages = range(-(-length // plan.page_tokens))
    pools = zip(plan.cache_groups, plan.cache_pages, strict=True)
    return [(0, 0) if group.kind == "recurrent" else [page % size for page in pages] for group, size in pools]
