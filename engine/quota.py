"""Bounds a queue so that one tenant cannot fill it for the others. A tenant is whoever holds one key."""

import threading
from collections import Counter


class TenantQuota:
    """A tenant may take more only while it holds fewer than are free, as ports do in a switch's shared buffer.

    So a lone tenant gets `limit`, and one that comes to a flood still gets half as many. Any thread may use this.
    """

    def __init__(self, limit: int) -> None:
        self._free = 2 * limit
        self._held: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def take(self, tenant: bytes, count: int = 1) -> bool:
        with self._lock:
            if self._held[tenant] >= self._free:
                return False
            self._held[tenant] += count
            self._free -= count
            return True

    def give_back(self, tenant: bytes, count: int = 1) -> None:
        with self._lock:
            self._held -= Counter({tenant: count})
            self._free += count
