"""Who holds which page of the cache. The backend owns the storage; these are only the books."""

from collections.abc import Iterable, Sequence

PageTables = Sequence[list[int]]  # one sequence's pages, in order, for each cache group


class PageAllocator:
    def __init__(self, pool_sizes: Sequence[int], page_tokens: int) -> None:
        self._sizes = pool_sizes
        self._page_tokens = page_tokens
        # Stacks: the page freed last is taken first, so memory that was never needed is never touched.
        self._free = [list(reversed(range(size))) for size in pool_sizes]

    def empty_tables(self) -> PageTables:
        return [[] for _ in self._sizes]

    def grow(self, tables: PageTables, tokens: int) -> bool:
        """Makes every table reach `tokens`. Where a pool is too short it takes nothing, and returns False."""
        missing = -(-tokens // self._page_tokens) - len(tables[0])
        if missing <= 0:
            return True
        if any(len(free) < missing for free in self._free):
            return False
        for table, free in zip(tables, self._free, strict=True):
            table.extend(reversed(free[-missing:]))
            del free[-missing:]
        return True

    def release(self, tables: PageTables) -> None:
        for table, free in zip(tables, self._free, strict=True):
            free.extend(reversed(table))
            table.clear()

    def audit(self, holders: Iterable[PageTables]) -> None:
        """Raises unless each page is either free or in one of `holders`, exactly once."""
        for group, (size, *lists) in enumerate(zip(self._sizes, self._free, *holders, strict=True)):
            pages = [page for each in lists for page in each]
            if sorted(pages) != list(range(size)):
                lost, doubled = len(set(range(size)) - set(pages)), len(pages) - len(set(pages))
                raise AssertionError(f"cache group {group} has {lost} pages lost and {doubled} counted twice")
