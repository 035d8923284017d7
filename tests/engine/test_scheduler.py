import random
import zlib

import numpy as np
import pytest

from engine.backends.reference.backend import ReferenceBackend
from engine.scheduler.generator import MAX_WAITING, Generator
from engine.scheduler.pages import PageAllocator
from engine.scheduler.request import ContextError, Listener, QueueFullError, Request
from engine.scheduler.sampler import Sampling
from tests.support.models import tiny_gguf
from tests.support.serving import certain, planned


class Watched:
    """Holds a backend's caller to the contract, and notes each step as (start, length) pairs."""

    def __init__(self, backend, plan):
        self.backend, self.plan, self.steps = backend, plan, []

    def run(self, segments):
        plan = self.plan
        assert 0 < len(segments) <= plan.max_batch
        assert all(segment.tokens for segment in segments)
        assert sum(len(segment.tokens) for segment in segments) <= plan.chunk_size
        assert sum(segment.outputs for segment in segments) <= plan.max_outputs
        self.steps.append([(segment.start, len(segment.tokens)) for segment in segments])
        return self.backend.run(segments)

    @property
    def starts(self):
        return sum(start == 0 for step in self.steps for start, _ in step)


def follower(tokens):
    return zlib.crc32(repr(tokens).encode()) % 64


class Checksum:
    """A model whose next token hangs on every token that it reads back through the page tables."""

    def __init__(self, plan, poison):
        self.page_tokens, self.poison, self.cache = plan.page_tokens, poison, {}

    def run(self, segments):
        chosen = []
        for segment in segments:
            for group, table in enumerate(segment.pages):
                positions = range(segment.start + len(segment.tokens))
                slots = [(group, table[at // self.page_tokens], at % self.page_tokens) for at in positions]
                self.cache.update(zip(slots[segment.start :], segment.tokens, strict=True))
                token = follower([self.cache[slot] for slot in slots])
            chosen += [token] * segment.outputs
        logits = certain(chosen, 64)
        logits[np.equal(chosen, self.poison)] = np.nan
        return logits


class Client(Listener):
    def __init__(self):
        self.left, self.heard, self.outcomes = False, [], []

    def gone(self):
        return self.left

    def hear(self, token):
        self.heard.append(token)
        return False

    def end(self, outcome):
        self.outcomes.append(outcome)


def checksum_generator(end_tokens=(), poison=-1, **fields):
    fields = {"context": 64, "page_tokens": 4, "cache_pages": (16,), "max_batch": 4, "max_outputs": 4} | fields
    plan = planned(tiny_gguf("llama"))[2].model_copy(update=fields)
    backend = Watched(Checksum(plan, poison), plan)
    return Generator(backend, plan, end_tokens), backend


def finish(generator):
    while generator.step():
        generator.audit()


REQUESTS = [
    Request(random.Random(seed).choices(range(512), k=length), 24, Sampling(temperature, seed=seed))
    for seed, (length, temperature) in enumerate([(1, 0), (29, 1), (32, 0), (45, 1), (20, 1)])
]


def replies(**settings):
    model, graph, plan = planned(tiny_gguf("granitemoe"), cache_type="f32", **settings)
    backend = Watched(ReferenceBackend(model, graph, plan), plan)
    generator = Generator(backend, plan, ())
    jobs = [generator.submit(request) for request in REQUESTS]
    finish(generator)
    return [job.reply for job in jobs], backend


@pytest.fixture(scope="module")
def alone():
    return replies(max_batch=1)[0]


@pytest.mark.parametrize("max_batch", [2, 3, 5])
def test_batched_equals_single(alone, max_batch):
    batched, backend = replies(max_batch=max_batch)
    assert batched == alone
    assert max(map(len, backend.steps)) == max_batch


def test_chunked_equals_whole(alone):
    assert replies(chunk_size=7)[0] == alone


def test_preempted_equals_fresh(alone):
    squeezed, backend = replies(context=96, cache_tokens=96)
    assert squeezed == alone
    assert backend.starts > len(REQUESTS)


@pytest.mark.parametrize("seed", range(12))
def test_a_storm_leaves_every_reply_right_and_every_page_accounted_for(seed):
    rng = random.Random(seed)
    generator, _ = checksum_generator(
        end_tokens={0, 1},
        poison=63,  # the model gives NaN in place of this token
        cache_pages=rng.choice([(16,), (17, 30), (40, 16)]),
        chunk_size=rng.choice([1, 5, 64]),
        max_batch=rng.choice([1, 3, 8]),
        max_outputs=rng.choice([2, 8]),
    )
    jobs = []
    for _ in range(400):
        if rng.random() < 0.12:
            prompt = rng.choices(range(64), k=rng.randint(1, 63))
            jobs.append(generator.submit(Request(prompt, rng.choice([None, 1, 9, 999]), listener=Client())))
        if jobs and rng.random() < 0.04:
            rng.choice(jobs[-6:]).listener.left = True
        generator.step()
        generator.audit()
    finish(generator)
    generator.audit()
    for job in jobs:
        [outcome] = job.listener.outcomes
        assert job.reply == [follower(job.tokens[:end]) for end in range(job.prompt_tokens, len(job.tokens))]
        assert job.listener.heard == [token for token in job.reply if token not in (0, 1)]
        assert {
            "stop": job.tokens[-1] in (0, 1),
            "length": len(job.tokens) == job.limit <= 64,
            "cancelled": job.listener.left,
            "failed": follower(job.tokens) == 63,
        }[outcome.reason]


def test_a_long_prompt_does_not_hold_up_a_reply_under_way():
    generator, backend = checksum_generator(chunk_size=8)
    generator.submit(Request([1, 2], 10))
    generator.step()
    generator.submit(Request([3] * 20, 1))
    finish(generator)
    assert backend.steps[1:5] == [[(2, 1), (0, 7)], [(3, 1), (7, 7)], [(4, 1), (14, 6)], [(5, 1)]]


def test_pages_are_taken_as_a_sequence_grows():
    generator, _ = checksum_generator()
    job = generator.submit(Request([1, 2, 3], 8))
    held = []
    while generator.step():
        held.append(len(job.pages[0]))
    assert held == [1, 1, 2, 2, 2, 2, 3, 0]


def test_leaving_during_a_prefill_or_in_the_queue_costs_no_further_step():
    generator, backend = checksum_generator(chunk_size=4)
    jobs = [generator.submit(Request([5] * 40, listener=Client())) for _ in range(2)]
    generator.step()
    for job in jobs:
        job.listener.left = True
    assert not generator.step()
    assert backend.steps == [[(0, 4)]]
    assert [job.outcome.reason for job in jobs] == ["cancelled"] * 2
    generator.audit()


def test_the_queue_is_bounded_and_a_place_comes_back():
    generator, _ = checksum_generator()
    for _ in range(4 + MAX_WAITING):
        generator.submit(Request([1], 1))
    with pytest.raises(QueueFullError):
        generator.submit(Request([1], 1))
    generator.step()
    job = generator.submit(Request([1], 1))
    finish(generator)
    assert job.outcome.reason == "length"


def test_a_prompt_must_leave_room_for_one_token():
    generator, _ = checksum_generator()
    with pytest.raises(ContextError, match=r"64 tokens.*64 tokens"):
        generator.submit(Request([1] * 64))
    job = generator.submit(Request([1] * 63, 1000))
    finish(generator)
    assert (job.outcome.reason, job.outcome.completion_tokens) == ("length", 1)


def test_the_audit_finds_a_page_that_is_lost_or_held_twice():
    pages = PageAllocator((4, 2), page_tokens=8)
    tables = pages.empty_tables()
    assert pages.grow(tables, 9)
    assert not pages.grow(tables, 17)
    pages.audit([tables])
    with pytest.raises(AssertionError, match="2 pages lost"):
        pages.audit([])
    with pytest.raises(AssertionError, match="2 counted twice"):
        pages.audit([tables, tables])
