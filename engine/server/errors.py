"""Errors of the inference API."""

from engine.errors import MoeboxError


class ApiError(MoeboxError):
    """An error with its HTTP status. Each protocol puts it in its own form."""

    def __init__(self, status: int, code: str, cause: str, remedy: str, param: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.status = status
        self.code = code
        self.param = param  # the request's field that is at fault


def openai_error(status: int, message: str, code: str | None, param: str | None = None) -> dict[str, object]:
    """The body of an error, in OpenAI's form."""
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(status: int, message: str) -> dict[str, object]:
    """The body of an error, in Anthropic's form."""
    kinds = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
    }
    kind = kinds.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_body(path: str, status: int, message: str, code: str | None, param: str | None = None) -> dict[str, object]:
    """The body of an error, in the form of the protocol that `path` belongs to."""
    if f"{path}/".startswith("/v1/messages/"):
        return anthropic_error(status, message)
    return openai_error(status, message, code, param)
