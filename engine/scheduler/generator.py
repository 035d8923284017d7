"""The engine's loop. A step is schedule, run, record."""

import threading
import time
from collections import deque
from collections.abc import Container

from engine.backends.step import Backend, Logits
from engine.errors import MoeboxError
from engine.planner.plan import Plan
from engine.scheduler.job import Job
from engine.scheduler.pages import PageAllocator
from engine.scheduler.request import ContextError, QueueFullError, Reason, Request
from engine.scheduler.scheduler import Scheduler

MAX_WAITING = 64  # requests beyond a full batch


class Generator:
    """Any thread may submit. One thread calls everything else."""

    def __init__(self, backend: Backend, plan: Plan, end_tokens: Container[int]) -> None:
        self._backend = backend
        self._context = plan.context
        self._end_tokens = end_tokens
        self._pages = PageAllocator(plan.cache_pages, plan.page_tokens)
        self._scheduler = Scheduler(plan, self._pages)
        self._arrivals: deque[Job] = deque()
        self._places = threading.Semaphore(plan.max_batch + MAX_WAITING)

    def submit(self, request: Request) -> Job:
        if len(request.prompt) >= self._context:
            raise ContextError(len(request.prompt), self._context)
        job = Job(request, self._context, self._pages.empty_tables())
        if not self._places.acquire(blocking=False):
            raise QueueFullError(MAX_WAITING)
        self._arrivals.append(job)
        return job

    def step(self) -> bool:
        """Returns False where there was nothing to run."""
        for job in self._jobs():
            if job.listener.gone():
                self._end(job, "cancelled")
        batch = self._scheduler.schedule()
        if not batch:
            return False
        began = time.perf_counter()
        logits = self._backend.run([segment for _, segment in batch])
        row = 0
        for job, segment in batch:
            job.started_at = job.started_at or began
            job.cached += len(segment.tokens)
            if segment.outputs:
                self._extend(job, logits[row])
                row += 1
        return True

    def abort(self, error: MoeboxError) -> None:
        """Fails every request that has not ended."""
        for job in self._jobs():
            self._end(job, "failed", error)

    def audit(self) -> None:
        self._pages.audit(job.pages for job in self._scheduler.running)

    def _jobs(self) -> list[Job]:
        scheduler = self._scheduler
        while self._arrivals:
            scheduler.waiting.append(self._arrivals.popleft())
        return [*scheduler.running, *scheduler.waiting]

    def _extend(self, job: Job, logits: Logits) -> None:
        try:
            token = job.sampler.sample(logits)
        except MoeboxError as error:
            self._end(job, "failed", error)
            return
        job.tokens.append(token)
        job.first_token_at = job.first_token_at or time.perf_counter()
        if token in self._end_tokens or job.listener.hear(token):
            self._end(job, "stop")
        elif len(job.tokens) == job.limit:
            self._end(job, "length")

    def _end(self, job: Job, reason: Reason, error: MoeboxError | None = None) -> None:
        self._scheduler.remove(job)
        self._places.release()
        job.end(reason, error)
