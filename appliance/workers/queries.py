"""What the daemon asks of a worker on its own account."""

import contextlib
import json

from pydantic import ValidationError

from appliance.errors import Conflict
from appliance.workers.call import BROKEN, WorkerCall
from engine.errors import MoeboxError
from engine.server.http import usage
from engine.server.spec import Benchmark, WorkerStatus
from engine.units import MIB

STATUS_SECONDS = 1
USAGE_SECONDS = 10
MAX_ANSWER_BYTES = MIB


def ask_status(socket: str) -> WorkerStatus | None:
    """None if it does not answer now."""
    try:
        status, body = _ask(socket, "GET", "/status", STATUS_SECONDS)
        return WorkerStatus.model_validate_json(body) if status == 200 else None
    except BROKEN:
        return None
    except ValidationError as error:
        raise MoeboxError(
            "the worker's status is not one that this daemon can read", "build its image from this version of Moebox"
        ) from error


def ask_usage(socket: str, ticket: str) -> str | None:
    """The token counts so far of a reply that is not streamed. None if the worker has no such reply, or is gone."""
    try:
        status, body = _ask(socket, "GET", f"{usage.ROUTE}/{ticket}", USAGE_SECONDS)
    except BROKEN:
        return None
    return body.decode() if status == 200 else None


def ask_benchmark(socket: str) -> Benchmark:
    """Has no time limit of its own: the supervisor kills a worker that stalls."""
    try:
        status, body = _ask(socket, "POST", "/benchmark", None)
    except BROKEN as error:
        raise Conflict("the worker ended before its benchmark did", "see the model's log") from error
    if status != 200:
        cause, _, remedy = json.loads(body)["error"]["message"].rpartition(": ")
        raise Conflict(cause, remedy)
    return Benchmark.model_validate_json(body)


def _ask(socket: str, method: str, path: str, seconds: float | None) -> tuple[int, bytes]:
    with contextlib.closing(WorkerCall(seconds)) as call:
        call.send(socket, method, path)
        with call.response() as response:
            body = response.read(MAX_ANSWER_BYTES)
            if response.length and len(body) < MAX_ANSWER_BYTES:
                raise ConnectionResetError("the worker ended in the middle of its answer")
            return response.status, body
