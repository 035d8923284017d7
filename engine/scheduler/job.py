"""A request's progress."""

import time

from engine.errors import MoeboxError
from engine.scheduler.pages import PageTables
from engine.scheduler.request import Outcome, Reason, Request
from engine.scheduler.sampler import Sampler


class Job:
    def __init__(self, request: Request, context: int, pages: PageTables) -> None:
        self.listener = request.listener
        self.sampler = Sampler(request.sampling)
        self.tokens = list(request.prompt)  # the prompt, then the reply
        self.prompt_tokens = len(self.tokens)
        self.limit = min(context, self.prompt_tokens + (request.max_tokens or context))
        self.pages = pages
        self.cached = 0  # how many of the tokens are in the cache
        self.outcome: Outcome | None = None
        self.submitted_at = time.perf_counter()
        self.started_at: float | None = None
        self.first_token_at: float | None = None

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    def end(self, reason: Reason, error: MoeboxError | None = None) -> None:
        now = time.perf_counter()
        started, first_token = self.started_at or now, self.first_token_at or now
        self.outcome = Outcome(
            reason,
            self.prompt_tokens,
            completion_tokens=len(self.tokens) - self.prompt_tokens,
            queue_seconds=started - self.submitted_at,
            prefill_seconds=first_token - started,
            decode_seconds=now - first_token,
            error=error,
        )
        self.listener.end(self.outcome)
