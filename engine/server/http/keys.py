"""How a key travels in a request."""

from typing import Protocol


class Headers(Protocol):
    """Looks a header up whatever the case of its name."""

    def get(self, name: str, /) -> str | None: ...


def presented_key(headers: Headers) -> str | None:
    """The key in `Authorization: Bearer`, or else in `x-api-key`."""
    scheme, _, token = (headers.get("Authorization") or "").strip().partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    return bearer or (headers.get("x-api-key") or "").strip() or None
