"""Whose a request is. Each key is a tenant, with a cache of its own and a fair share of every queue.

The daemon names the tenant in HEADER, and relays none of a client's headers. `moebox serve` has one key at most, and so
one tenant; it does not read HEADER.
"""

import hashlib
import hmac

HEADER = "X-Moebox-Tenant"


def tenant_of(key: str, secret: str) -> bytes:
    """A worker may run a hostile file, so without the daemon's secret this tells it nothing of the key."""
    return hmac.new(secret.encode(), b"tenant " + key.encode(errors="surrogatepass"), "sha256").hexdigest().encode()


def cache_salt(tenant: bytes, chosen: str) -> bytes:
    """A request's own salt can only divide its tenant's cache further."""
    return hashlib.sha256(tenant).digest() + chosen.encode(errors="surrogatepass")
