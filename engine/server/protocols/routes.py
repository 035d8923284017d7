"""The routes under /v1."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from flask import Blueprint, Response, abort, request

from engine.server import usage
from engine.server.errors import ApiError
from engine.server.listen import client_disconnected
from engine.server.protocols.chat import ChatWriter
from engine.server.protocols.completions import CompletionWriter
from engine.server.protocols.messages import MessagesWriter
from engine.server.protocols.messages_request import CountBody
from engine.server.protocols.responses import ResponsesWriter
from engine.server.protocols.writer import Writer, encode
from engine.server.reply import Reply
from engine.server.service import Service
from engine.text.replies.pieces import Json

PROTOCOLS: dict[str, type[Writer[Any]]] = {
    "/v1/chat/completions": ChatWriter,
    "/v1/completions": CompletionWriter,
    "/v1/responses": ResponsesWriter,
    "/v1/messages": MessagesWriter,
}
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the latter is for nginx


def routes(service: Service) -> Blueprint:
    blueprint = Blueprint("protocols", __name__)
    card = {"id": service.name, "object": "model", "created": service.created, "owned_by": "moebox"}
    awaited: dict[str, Reply] = {}  # the whole replies that are under way, by ticket

    @blueprint.get("/v1/models")
    def models() -> Json:
        return {"object": "list", "data": [card]}

    @blueprint.get("/v1/models/<path:name>")
    def model(name: str) -> Json:
        _require_model(service, name)
        return card

    @blueprint.post("/v1/messages/count_tokens")
    def count_tokens() -> Json:
        body = CountBody.parse(request.get_data(cache=False))
        _require_model(service, body.model)
        return {"input_tokens": service.count_tokens(body.chat())}

    @blueprint.get(f"{usage.ROUTE}/<ticket>")
    def used(ticket: str) -> str:
        return _counts((awaited.get(ticket) or abort(404)).generated())

    for path, writer in PROTOCOLS.items():
        blueprint.add_url_rule(path, path, partial(_answer, service, awaited, writer), methods=["POST"])
    return blueprint


def _require_model(service: Service, name: str | None) -> None:
    if name and name != service.name:
        raise ApiError(404, "model_not_found", f"there is no model {name!r:.80}", f"ask for {service.name!r}", "model")


def _answer(service: Service, awaited: dict[str, Reply], protocol: type[Writer[Any]]) -> Response:
    body = protocol.reads.parse(request.get_data(cache=False))
    _require_model(service, body.model)
    reply = service.ask(body.query(), client_disconnected(request.environ))
    writer = protocol(body, reply, service.name)
    is_metered = usage.QUERY in request.args
    if not reply.query.stream:
        with closing(reply), ExitStack() as listed:
            if ticket := request.args.get(usage.QUERY):
                awaited[ticket] = reply
                listed.callback(awaited.pop, ticket, None)
            whole = encode(writer.whole(reply.whole()))
        headers = {usage.HEADER: _counts(reply.used())} if is_metered else {}
        return Response(whole, mimetype="application/json", headers=headers)
    events = _stream(reply, writer, request.path, is_metered)
    response = Response(events, mimetype="text/event-stream", headers=STREAM_HEADERS)
    response.call_on_close(reply.close)
    return response


def _stream(reply: Reply, writer: Writer[Any], path: str, is_metered: bool) -> Iterator[bytes]:
    yield writer.opening().encode()  # sends the headers at once
    told = 0, 0
    try:
        for events in reply:
            text = "".join(map(writer.event, events)) if events else writer.keep_alive()
            if is_metered and (used := reply.used()) != told:
                text, told = usage.usage_comment(_counts(used, told)) + text, used
            yield text.encode()
        yield writer.closing().encode()
    except ApiError as error:
        yield writer.failure(path, error)


def _counts(used: tuple[int, int], told: tuple[int, int] = (0, 0)) -> str:
    return f"{used[0] - told[0]} {used[1] - told[1]}"
