"""How tenants share the batch's slots and the cache's pages. A lone tenant is served first come, first served."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from engine.scheduler.job import Job

MAX_OVERTAKEN = 16  # later jobs that may start before one that waits for pages
TURN_TOKENS = 128  # that a job may read or write before it has to make way for an equal


def in_turn(waiting: Iterable[Job], running: Sequence[Job], rotation: Iterable[bytes]) -> Iterator[Job]:
    """Each job comes from the tenant that then has the fewest running. Of equals, the first in `rotation` goes."""
    queues: dict[bytes, deque[Job]] = {tenant: deque() for tenant in rotation}
    for job in waiting:
        queues[job.tenant].append(job)
    while queues := {tenant: queue for tenant, queue in queues.items() if queue}:
        yield queues[min(queues, key=_slots(running).__getitem__)].popleft()


def holds_up(blocked: Job, later: Job, running: Sequence[Job]) -> bool:
    """Whether a job that waits for pages keeps a later one waiting. A tenant that is being served holds up no other."""
    is_overdue = blocked.overtaken >= MAX_OVERTAKEN
    if blocked.tenant == later.tenant:
        return is_overdue
    slots = _slots(running)
    return not slots[blocked.tenant] and (is_overdue or slots[later.tenant] > 0)


def owes_slot(job: Job, running: Sequence[Job]) -> Job | None:
    """The job that owes this one its slot: the newest of the tenant with the most."""
    slots = _slots(running)
    own = slots[job.tenant]
    owing = (each for each in reversed(running) if slots[each.tenant] > own + 1 or (not own and each.has_had_its_turn))
    return max(owing, key=lambda each: slots[each.tenant], default=None)


def owes_pages(job: Job, needed: int, running: Sequence[Job], pool: int) -> Job | None:
    """The job that owes this one pages: of a tenant that has more than an equal share, if this one would not."""
    pages = _pages(running)
    share = pool / len({job.tenant, *pages})
    if pages[job.tenant] + needed > share:
        return None
    owing = (each for each in reversed(running) if pages[each.tenant] > share and each.has_had_its_turn)
    return max(owing, key=lambda each: pages[each.tenant], default=None)


def first_to_go(running: Sequence[Job]) -> Job:
    """When a reply needs a page and none is left: the newest job of the tenant that has the most."""
    pages = _pages(running)
    return max(reversed(running), key=lambda job: pages[job.tenant])


def _slots(running: Iterable[Job]) -> Counter[bytes]:
    return Counter(job.tenant for job in running)


def _pages(running: Iterable[Job]) -> Counter[bytes]:
    return Counter(tenant for tenant, _ in {(job.tenant, page) for job in running for page in job.lease.table})
