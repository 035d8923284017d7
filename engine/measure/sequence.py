"""Feeds one sequence to a backend, with no scheduler."""

from collections.abc import Iterator, Sequence

from engine.backends.step import Backend, Logits, Segment
from engine.backends.tables import lone_tables
from engine.planner.plan import Plan


def feed(backend: Backend, plan: Plan, tokens: Sequence[int], start: int = 0, outputs: int = 1) -> Iterator[Logits]:
    """Runs `tokens` from position `start` on, and yields the logits of the last `outputs` of them, a step at a time."""
    first_output, done = len(tokens) - outputs, 0
    while done < len(tokens):
        end = min(len(tokens), done + plan.chunk_size, max(done, first_output) + plan.max_outputs)
        tables = lone_tables(plan, start + end)
        yield backend.run([Segment(tokens[done:end], start + done, tables, max(0, end - max(done, first_output)))])
        done = end
