"""Chooses what each step runs: a token of every reply that is under way, and then chunks of prompts."""

from collections import deque

from engine.backends.step import Segment
from engine.planner.plan import Plan
from engine.scheduler.job import Job
from engine.scheduler.pages import PageAllocator
from engine.scheduler.prefixes import Lease, PrefixIndex

STALL_SECONDS = 0.3  # how long prompts may make a step last, when a reply is waiting for it
LEAST_SHARE = 32  # tokens of prompts in such a step, however slow it is: fewer would hardly share an expert's read
MAX_OVERTAKEN = 16  # later jobs that may start before one that waits for pages

Batch = list[tuple[Job, Segment]]


class Scheduler:
    def __init__(self, plan: Plan, stall_seconds: float) -> None:
        self._page_tokens = plan.page_tokens
        self._chunk_size = plan.chunk_size
        self._seats = min(plan.max_batch, plan.max_outputs, plan.chunk_size)
        self._stall_seconds = stall_seconds
        self._pages = PageAllocator(plan.cache_pages)
        self._prefixes = PrefixIndex(self._pages, plan.page_tokens)
        self.waiting: deque[Job] = deque()  # these hold no pages
        self.running: list[Job] = []  # in the order of their admission
        self._may_admit = False  # something has happened that could let a waiting job in
        self._oldest_is_due = False
        self._prefill_tps = 1.0  # in the last step that read a prompt

    def empty_lease(self) -> Lease:
        """Any thread may call this."""
        return Lease(self._pages.empty_tables())

    def add(self, job: Job) -> None:
        self.waiting.append(job)
        self._may_admit = True

    def schedule(self) -> Batch:
        for job in self.running:  # pre-emption only ever shortens this list from its end
            while job.cached == len(job.lease.tables[0]) * self._page_tokens and not self._reserve(job):
                # The oldest job always ends, since a pool holds a whole context.
                if self._preempt(self.running[-1]) is job:
                    break
        if self._may_admit:
            self._admit()
        batch, reading = [], []
        for job in self.running:
            if job.cached + 1 == len(job.tokens):
                batch.append((job, Segment(job.tokens[-1:], job.cached, job.lease.tables)))
            else:
                reading.append(job)
        if reading:
            self._add_chunks(batch, reading)
        return batch

    def record(self, batch: Batch, seconds: float) -> None:
        """Notes that a step has run. Pages are shared as soon as they are full, so a job that leaves wastes none."""
        read = 0
        for job, segment in batch:
            if segment.start < job.reused:
                job.reused = segment.start
            job.cached += len(segment.tokens)
            read += len(segment.tokens) - segment.outputs
            if job.cached // self._page_tokens > len(job.lease.blocks):
                self._prefixes.publish(job.lease, job.tokens, job.cached)
        if read:
            self._prefill_tps = read / seconds

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._prefixes.release(job.lease)
        self._may_admit = True

    def distrust(self, job: Job) -> None:
        """Drops the pages behind a job's NaN: those that it wrote, and those that it alone was reading.

        The latter may be the work of a job that left before it saw any logits. Jobs that read the former start again.
        """
        written = job.reused // self._page_tokens
        suspects = (block for index, block in enumerate(job.lease.blocks) if index >= written or block.users == 1)
        if first := next(suspects, None):
            for reader in reversed([each for each in self.running if first in each.lease.blocks]):
                self._preempt(reader)
            self._prefixes.forget(first)

    def audit(self) -> None:
        self._prefixes.audit([job.lease for job in self.running])

    def _admit(self) -> None:
        """First come, first served, except that a job which must wait does not hold up one that need not."""
        self._may_admit = False
        blocked: list[Job] = []
        for job in list(self.waiting):
            if len(self.running) == self._seats or any(each.overtaken >= MAX_OVERTAKEN for each in blocked):
                return
            cached = self._prefixes.attach(job.lease, job.tokens)
            if not self._is_being_read(job, cached):
                # The whole prompt's pages are taken at once: prompts that each held a part could block each other.
                if self._reserve(job):
                    job.cached = cached
                    self.waiting.remove(job)
                    self.running.append(job)
                    for each in blocked:
                        each.overtaken += 1
                    continue
                blocked.append(job)
            self._prefixes.release(job.lease)

    def _is_being_read(self, job: Job, start: int) -> bool:
        """Whether a running job is about to compute this job's next page, so that one prefill can serve both."""
        end = start + self._page_tokens
        return end < len(job.tokens) and any(
            other.cached + 1 < len(other.tokens)
            and other.lease.blocks[-1:] == job.lease.blocks[-1:]
            and other.tokens[start:end] == job.tokens[start:end]
            for other in self.running
        )

    def _reserve(self, job: Job) -> bool:
        """Gives a job pages for all its tokens, or none."""
        missing = -(-len(job.tokens) // self._page_tokens) - len(job.lease.tables[0])
        short = missing - self._pages.free
        if short > self._prefixes.idle:
            return False
        self._prefixes.evict(short)
        self._pages.take(job.lease.tables, missing)
        return True

    def _preempt(self, job: Job) -> Job:
        """Sends a job back to wait. It will resume from whatever the prefix index still has by then."""
        self.remove(job)
        job.cached = 0
        self.waiting.appendleft(job)
        return job

    def _add_chunks(self, batch: Batch, reading: list[Job]) -> None:
        """The prompt nearest its end goes first, but never twice in a row ahead of the oldest: neither can starve."""
        oldest = reading[0]
        reading.sort(key=lambda job: 0 if self._oldest_is_due and job is oldest else len(job.tokens) - job.cached)
        self._oldest_is_due = reading[0] is not oldest
        self._may_admit = True  # some may be waiting for these very pages
        room = self._chunk_size - len(batch)
        share = int(min(room, max(LEAST_SHARE, self._prefill_tps * self._stall_seconds)))
        for job in reading:
            # Only the last chunk of a step can stop short of its prompt's end, so whoever is in the batch is waiting.
            count = min(len(job.tokens) - job.cached, share if batch else room)
            if count <= 0:
                return
            end = job.cached + count
            outputs = int(end == len(job.tokens))
            batch.append((job, Segment(job.tokens[job.cached : end], job.cached, job.lease.tables, outputs)))
            share -= count
