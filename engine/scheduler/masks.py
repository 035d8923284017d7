"""Works out which tokens each schema allows next, on a thread for each tenant.

A pattern can take seconds for one token. Its reply then sits steps out, and other tenants' replies go on.
"""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from engine.scheduler.job import Job, Mask

WAIT_SECONDS = 0.01  # a usual mask takes well under a millisecond


class Masks:
    """For the generator's thread."""

    def __init__(self) -> None:
        self._threads: dict[bytes, tuple[ThreadPoolExecutor, Future[Mask]]] = {}  # each with its latest task

    def begin(self, job: Job) -> None:
        """Sets `job.mask`, for its next token."""
        if job.tenant in self._threads:
            thread, _ = self._threads[job.tenant]
        else:
            # An executor's thread ends when the executor is dropped.
            self._threads = {tenant: each for tenant, each in self._threads.items() if not each[1].done()}
            thread = ThreadPoolExecutor(1, "masks")
        job.mask = thread.submit(_allowed, job)
        self._threads[job.tenant] = thread, job.mask


def wait_for_any(jobs: Iterable[Job]) -> bool:
    """Whether one of their masks was ready within a moment."""
    return bool(wait([job.mask for job in jobs if job.mask], WAIT_SECONDS, FIRST_COMPLETED).done)


def _allowed(job: Job) -> Mask:
    return job.constraint.allowed() if job.constraint and not job.outcome else None
