"""How much a benchmark asks of a model. The worker does it, and the daemon follows it in the worker's counters."""

from dataclasses import dataclass

from engine.planner.plan import Plan
from engine.server.spec import Activity

PART_SECONDS = 10  # what each part may take, by the plan's prediction
PROMPT_TOKENS = range(32, 513)
REPLY_TOKENS = range(4, 65)


@dataclass(frozen=True)
class Work:
    prompt_tokens: int
    reply_tokens: int

    def share_done(self, before: Activity, now: Activity) -> float:
        """Each part counts for half."""
        prefilled = (now.prefill_tokens - before.prefill_tokens) / self.prompt_tokens
        generated = (now.generated_tokens - before.generated_tokens) / self.reply_tokens
        return round(sum(min(max(part, 0), 1) for part in (prefilled, generated)) / 2, 2)


def benchmark_work(plan: Plan) -> Work:
    prompt_tokens = min(_within(PROMPT_TOKENS, plan.prefill_tps), plan.chunk_size, max(1, plan.context - 1))
    return Work(prompt_tokens, _within(REPLY_TOKENS, plan.decode_tps))


def _within(counts: range, tokens_a_second: float) -> int:
    return min(max(counts[0], int(tokens_a_second * PART_SECONDS)), counts[-1])
