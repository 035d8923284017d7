"""Errors that HTTP tells apart. Any other MoeboxError is a 400."""

from engine.errors import MoeboxError
from engine.server.errors import ApiError


class StatusError(MoeboxError):
    status: int


class Unauthorized(StatusError):
    status = 401


class Forbidden(StatusError):
    status = 403


class NotFound(StatusError):
    status = 404


class Conflict(StatusError):
    status = 409


class Throttled(StatusError):
    status = 429

    def __init__(self, cause: str, seconds: int) -> None:
        super().__init__(cause, f"try again in {seconds} seconds")
        self.seconds = seconds


class Unavailable(StatusError):
    status = 503


def status_of(error: MoeboxError) -> int:
    return error.status if isinstance(error, StatusError | ApiError) else 400
