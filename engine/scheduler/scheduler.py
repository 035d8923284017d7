"""Chooses what each step runs: first come, first served.

A job is admitted only into a step that has room left once every older job has had all its tokens. So only the
youngest running job can be part-way through its prompt, and the others decode in every step.
"""

from collections import deque

from engine.backends.step import Segment
from engine.planner.plan import Plan
from engine.scheduler.job import Job
from engine.scheduler.pages import PageAllocator


class Scheduler:
    def __init__(self, plan: Plan, pages: PageAllocator) -> None:
        self._pages = pages
        self._chunk_size = plan.chunk_size
        self._seats = min(plan.max_batch, plan.max_outputs)
        self.waiting: deque[Job] = deque()  # these hold no pages
        self.running: list[Job] = []  # oldest first

    def schedule(self) -> list[tuple[Job, Segment]]:
        batch: list[tuple[Job, Segment]] = []
        room = self._chunk_size
        while room and (len(batch) < len(self.running) or self._admit()):
            job = self.running[len(batch)]
            known = len(job.tokens)
            if self._pages.grow(job.pages, known):
                end = min(known, job.cached + room)
                batch.append((job, Segment(job.tokens[job.cached : end], job.cached, job.pages, int(end == known))))
                room -= end - job.cached
            else:
                self._preempt()
        return batch

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._pages.release(job.pages)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._seats:
            return False
        # The whole prompt's pages are taken at once: a prefill that could not finish would be work thrown away.
        job = self.waiting[0]
        if not self._pages.grow(job.pages, len(job.tokens)):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt(self) -> None:
        """Sends the youngest job back to be recomputed. The oldest always ends, since a pool holds a whole context."""
        job = self.running.pop()
        self._pages.release(job.pages)
        job.cached = 0
        self.waiting.appendleft(job)
