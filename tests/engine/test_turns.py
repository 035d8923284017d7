"""Each CoreLocks opens the file for itself, so threads contend as processes do."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from engine.server.sharing import core_locks as module
from engine.server.sharing.core_locks import CoreLocks
from tests.support.daemon import wait_for


@pytest.fixture
def turns(tmp_path):
    (tmp_path / "cores").write_bytes(bytes(4))
    with contextlib.ExitStack() as stack:
        yield lambda threads: stack.enter_context(contextlib.closing(CoreLocks(tmp_path / "cores", threads)))


def test_workers_that_fit_the_cores_together_do_not_wait_and_a_dead_one_holds_none(turns):
    one, three, more = turns(1), turns(3), turns(99)
    one.take(), three.take()
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(more.take)
        wait_for(lambda: more.is_waiting)
        one.leave()
        assert not taking.done()
        three.close()
        taking.result(60)


def test_busy_workers_never_overlap_and_none_starves(turns, monkeypatch):
    monkeypatch.setattr(module, "TURN_NS", 1_000_000)
    stepping, order = threading.Lock(), []

    def work(name, own):
        while min(map(order.count, "abc")) < 5:
            own.take()
            assert stepping.acquire(blocking=False)
            threading.Event().wait(0.0005)
            if order[-1:] != [name]:
                order.append(name)
            stepping.release()
        own.leave()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "abc", [turns(4), turns(4), turns(1)], timeout=60))


def test_none_waits_while_turns_are_suspended_and_they_count_again_afterwards(turns, tmp_path):
    frozen, other = turns(4), turns(4)
    frozen.take()
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(other.take)
        wait_for(lambda: other.is_waiting)
        with module.suspend_turns(tmp_path / "cores"):
            taking.result(60)
            other.take()
        taking = pool.submit(other.take)
        wait_for(lambda: other.is_waiting)
        frozen.leave()
        taking.result(60)


def test_a_waiting_worker_does_not_try_each_core_at_each_poll(turns, tmp_path, monkeypatch):
    """It wakes on a core that another's step is using."""
    (tmp_path / "cores").write_bytes(bytes(192))
    few, gap, most, late = turns(4), turns(8), turns(180), turns(8)
    few.take(), gap.take(), most.take()
    monkeypatch.setattr(module.fcntl, "fcntl", calls := mock.Mock(wraps=module.fcntl.fcntl))
    assert not late._take_cores() and calls.call_count <= 3
    gap.leave()
    assert late._take_cores() and not gap._take_cores()
