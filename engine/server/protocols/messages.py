"""A reply in Anthropic's messages: a run of content blocks."""

from engine.server.protocols.messages_request import MessagesBody
from engine.server.protocols.writer import Writer, arguments_text, named_event, new_id
from engine.server.query import End, Event
from engine.text.replies.pieces import Call, Json, Piece, Reasoning, Text

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use"}


class MessagesWriter(Writer[MessagesBody]):
    reads = MessagesBody
    id_prefix = "msg_"

    _index = -1  # of the block under way
    _open: type | None = None  # its kind

    def whole(self, choices: list[list[Event]]) -> Json:
        content = [_block(piece) for _, piece, _ in choices[0] if not isinstance(piece, End)]
        return self._head() | {"content": content, **self._ending(), "usage": self._usage()} | self.extras()

    def opening(self) -> str:
        usage = {"input_tokens": self.reply.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._head() | empty)

    def event(self, event: Event) -> str:
        piece = event.piece
        if isinstance(piece, End):
            return self._stop_block()
        frames = ""
        if type(piece) is not self._open or isinstance(piece, Call):
            frames = self._stop_block()
            self._index, self._open = self._index + 1, type(piece)
            empty = Call(piece.name, {}) if isinstance(piece, Call) else type(piece)("")
            frames += named_event("content_block_start", index=self._index, content_block=_block(empty))
        return frames + named_event("content_block_delta", index=self._index, delta=_delta(piece))

    def keep_alive(self) -> str:
        return named_event("ping")

    def closing(self) -> str:
        last = named_event("message_delta", delta=self._ending(), usage=self._usage(), **self.extras())
        return last + named_event("message_stop")

    def _stop_block(self) -> str:
        return named_event("content_block_stop", index=self._index) if self._open else ""

    def _head(self) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.model}

    def _ending(self) -> Json:
        end = self.reply.ends[0]
        if end.stop and end.reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop}
        return {"stop_reason": _STOP_REASONS[end.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input tokens."""
        outcome = self.reply.ends[0].outcome
        return {
            "input_tokens": outcome.prompt_tokens - outcome.cached_tokens,
            "cache_read_input_tokens": outcome.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": outcome.completion_tokens,
        }


def _block(piece: Piece) -> Json:
    match piece:
        case Text():
            return {"type": "text", "text": piece.text}
        case Reasoning():
            return {"type": "thinking", "thinking": piece.text, "signature": ""}
        case Call():
            return {"type": "tool_use", "id": new_id("toolu_"), "name": piece.name, "input": piece.arguments}


def _delta(piece: Piece) -> Json:
    match piece:
        case Text():
            return {"type": "text_delta", "text": piece.text}
        case Reasoning():
            return {"type": "thinking_delta", "thinking": piece.text}
        case Call():
            return {"type": "input_json_delta", "partial_json": arguments_text(piece)}
