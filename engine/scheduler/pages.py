"""Which pages of the cache are free. The backend owns the storage; these are only the books."""

from collections.abc import Iterable, Sequence

PageTables = Sequence[list[int]]  # one sequence's pages, in order, for each cache group


class PageAllocator:
    """A page that is not free has one owner: a job, or the prefix index, which lends it to any number of jobs."""

    def __init__(self, pool_sizes: Sequence[int]) -> None:
        self._sizes = pool_sizes
        # Stacks: the page freed last is taken first, so memory that was never needed is never touched.
        self._free = [list(reversed(range(size))) for size in pool_sizes]

    @property
    def free(self) -> int:
        """How many pages every group can give."""
        return min(map(len, self._free))

    def empty_tables(self) -> PageTables:
        return [[] for _ in self._sizes]

    def take(self, tables: PageTables, count: int) -> None:
        for table, free in zip(tables, self._free, strict=True):
            table.extend(free.pop() for _ in range(count))

    def give_back(self, tables: Iterable[Sequence[int]]) -> None:
        for table, free in zip(tables, self._free, strict=True):
            free.extend(reversed(table))

    def audit(self, owners: Iterable[PageTables]) -> None:
        """Raises unless each page is either free or in one of `owners`, exactly once."""
        for group, (size, *lists) in enumerate(zip(self._sizes, self._free, *owners, strict=True)):
            pages = [page for each in lists for page in each]
            if sorted(pages) != list(range(size)):
                lost, doubled = len(set(range(size)) - set(pages)), len(pages) - len(set(pages))
                raise AssertionError(f"cache group {group} has {lost} pages lost and {doubled} counted twice")
