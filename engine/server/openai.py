"""OpenAI's routes, and its replies made from a Reply's events."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from flask import Blueprint, Response, jsonify, request

from engine.scheduler.request import Outcome
from engine.server.errors import ApiError, openai_error
from engine.server.listen import client_disconnected
from engine.server.openai_requests import Body, ChatBody, CompletionBody
from engine.server.reply import Reply
from engine.server.service import Service

Json = dict[str, object]

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the latter is for nginx


@dataclass(frozen=True)
class Form:
    """Where chats and completions differ. The last four give the fields of a choice."""

    body: type[Body]
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[str], Json]
    opening: Json | None
    piece: Callable[[str], Json]
    ending: Json


CHAT = Form(
    ChatBody,
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    whole=lambda text: {"message": {"role": "assistant", "content": text, "refusal": None}},
    opening={"delta": {"role": "assistant", "content": ""}},
    piece=lambda text: {"delta": {"content": text}},
    ending={"delta": {}},
)
COMPLETION = Form(
    CompletionBody,
    "cmpl",
    "text_completion",
    "text_completion",
    whole=lambda text: {"text": text},
    opening=None,
    piece=lambda text: {"text": text},
    ending={"text": ""},
)


def routes(service: Service) -> Blueprint:
    blueprint = Blueprint("openai", __name__, url_prefix="/v1")
    card = {"id": service.name, "object": "model", "created": service.created, "owned_by": "moebox"}

    @blueprint.get("/models")
    def models() -> Response:
        return jsonify(object="list", data=[card])

    @blueprint.get("/models/<path:name>")
    def model(name: str) -> Response:
        _require_model(service, name)
        return jsonify(card)

    @blueprint.post("/chat/completions")
    def chat() -> Response:
        return _answer(service, CHAT)

    @blueprint.post("/completions")
    def completion() -> Response:
        return _answer(service, COMPLETION)

    return blueprint


def _require_model(service: Service, name: str) -> None:
    if name != service.name:
        raise ApiError(404, "model_not_found", f"there is no model {name!r:.80}", f"ask for {service.name!r}", "model")


def _answer(service: Service, form: Form) -> Response:
    body = form.body.parse(request.get_data(cache=False))
    _require_model(service, body.model or service.name)
    reply = service.ask(body.query(), client_disconnected(request.environ))
    head: Json = {
        "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
        "object": form.chunk_object if body.stream else form.whole_object,
        "created": int(time.time()),
        "model": service.name,
    }
    if not body.stream:
        with closing(reply):
            return jsonify(head | _whole(reply, form))
    events = _stream(reply, form, head, body.stream_options.include_usage)
    response = Response(events, mimetype="text/event-stream", headers=STREAM_HEADERS)
    response.call_on_close(reply.close)
    return response


def _whole(reply: Reply, form: Form) -> Json:
    *events, outcome = reply
    assert isinstance(outcome, Outcome)
    if error := _failure(outcome):
        raise error
    text = "".join(event for event in events if isinstance(event, str))
    return _choices(form.whole(text), outcome.reason) | _usage(outcome) | _timings(outcome)


def _stream(reply: Reply, form: Form, head: Json, include_usage: bool) -> Iterator[bytes]:
    if include_usage:
        head = head | {"usage": None}
    yield _frame(head | _choices(form.opening)) if form.opening else b": accepted\n\n"  # sends the headers at once
    # The frame is built once, and a token costs only the quoting of its text.
    before, _, after = _frame(head | _choices(form.piece("\0"))).rpartition(json.dumps("\0").encode())
    for event in reply:
        if isinstance(event, str):
            yield before + json.dumps(event).encode() + after
        elif not isinstance(event, Outcome):
            yield b": waiting\n\n"
        elif error := _failure(event):
            yield _frame(openai_error(error.status, str(error), error.code))
        else:
            last = head | _choices(form.ending, event.reason)
            if include_usage:
                yield _frame(last)
                last = head | {"choices": []} | _usage(event)
            yield _frame(last | _timings(event)) + b"data: [DONE]\n\n"


def _frame(chunk: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and its kin.
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


def _failure(outcome: Outcome) -> ApiError | None:
    if outcome.reason == "cancelled":
        return ApiError(499, "cancelled", "the client closed its connection", "keep it open until the reply ends")
    error = outcome.error
    if error is None or isinstance(error, ApiError):
        return error
    return ApiError(500, "generation_failed", error.cause, error.remedy)


def _choices(fields: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}]}


def _usage(outcome: Outcome) -> Json:
    prompt, completion = outcome.prompt_tokens, outcome.completion_tokens
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}}


def _timings(outcome: Outcome) -> Json:
    timings = {
        "queue_ms": 1000 * outcome.queue_seconds,
        "prefill_ms": 1000 * outcome.prefill_seconds,
        "decode_ms": 1000 * outcome.decode_seconds,
        "prefill_tps": outcome.prefill_tps,
        "decode_tps": outcome.decode_tps,
    }
    return {"timings": {name: round(value, 2) for name, value in timings.items()}}
