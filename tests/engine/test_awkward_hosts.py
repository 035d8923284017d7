"""Hosts with unequal cores, or that refuse to place memory or threads. The logits must not change."""

import ctypes
import errno
import os
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine.backends.cpu.backend import CpuBackend
from engine.planner.plan import NodeThreads
from tests.support.engines import all_logits, load, planned, random_tokens
from tests.support.models import tiny_gguf
from tests.support.needs import missing

TOKENS = random_tokens(100)
SYSCALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "move_pages": 279, "sched_setaffinity": 203},
    "aarch64": {"mbind": 235, "set_mempolicy": 237, "move_pages": 239, "sched_setaffinity": 122},
}[platform.machine()]
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER_MODE = 38, 22, 2
LOAD, JUMP_IF_EQUAL, RETURN, ERRNO, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000


def run_pinned(cpus):
    """What the backend calls degraded, once its logits have been compared with one thread's."""
    path = tiny_gguf("granitemoe")
    model, graph, plan = planned(path, threads=len(cpus), cache_type="f32")
    plan = plan.model_copy(update={"nodes": (NodeThreads(node=0, threads=len(cpus), cpus=cpus),)})
    backend = CpuBackend(model, graph, plan)
    alone = all_logits(*load(path, threads=1, cache_type="f32"), TOKENS)
    np.testing.assert_allclose(all_logits(backend, plan, TOKENS, decoded=20), alone, rtol=0, atol=1e-4)
    return backend.degraded


def refuse_in_this_thread(numbers):
    """As a container's seccomp profile does. It binds the calling thread, and those that it starts."""
    steps = [(LOAD, 0, 0, 0)]
    for number in numbers:
        steps += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, ERRNO | errno.EPERM)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) or libc.prctl(SET_SECCOMP, FILTER_MODE, program, 0, 0):
        missing("this kernel has no seccomp filters")
    assert (libc.syscall(SYSCALLS["mbind"], 0, 0, 0, 0, 0, 0), ctypes.get_errno()) == (-1, errno.EPERM)


def test_one_fast_core_beside_five_slow_ones():
    """Five threads that share a CPU are each a fifth as fast, and are stopped in the middle of their work."""
    allowed = sorted(os.sched_getaffinity(0))
    assert run_pinned((allowed[0], *[allowed[-1]] * 5)) == ()


@pytest.mark.parametrize("pinning", [True, False])
def test_a_host_that_refuses_to_place_memory_or_threads(pinning):
    def run():
        refuse_in_this_thread(n for name, n in SYSCALLS.items() if not (pinning and name == "sched_setaffinity"))
        return run_pinned((min(os.sched_getaffinity(0)),) * 2)

    tiny_gguf("granitemoe")  # made here, so that no library's lasting thread is born under the filter
    with ThreadPoolExecutor(1) as thread:
        degraded = thread.submit(run).result()
    assert degraded == (() if pinning else ("The threads could not be pinned to their cores, so speed may vary.",))
