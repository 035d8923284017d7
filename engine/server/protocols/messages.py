"""A reply in Anthropic's messages: a run of content blocks."""

from engine.server.generation.query import End, Event
from engine.server.protocols.messages_request import MessagesBody
from engine.server.protocols.writer import Writer, named_event, new_id
from engine.text.replies.pieces import Arguments, Broken, Call, CallStart, Json, Reasoning, Text

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use"}


class MessagesWriter(Writer[MessagesBody]):
    reads = MessagesBody
    id_prefix = "msg_"

    _index = -1  # of the block under way
    _open: type | None = None  # its kind

    def whole(self, choices: list[list[Event]]) -> Json:
        """A broken call is left out, since an `input` cannot show that it is unfinished."""
        content = [_block(piece) for _, piece, _ in choices[0] if isinstance(piece, Text | Reasoning | Call)]
        return self._head() | {"content": content, **self._ending(), "usage": self._usage()} | self.extras()

    def opening(self) -> str:
        usage = {"input_tokens": self.reply.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._head() | empty)

    def event(self, event: Event) -> str:
        piece, frames = event.piece, ""
        match piece:
            case End() | Call():
                return self._stop_block()
            case Broken():  # its block is never stopped, which is when Claude Code would run it
                self._open = None
                return ""
            case CallStart():
                return self._start_block(Call(piece.name, {}))
            case Text() | Reasoning() if type(piece) is not self._open:
                frames = self._start_block(type(piece)(""))
        return frames + named_event("content_block_delta", index=self._index, delta=_delta(piece))

    def keep_alive(self) -> str:
        return named_event("ping")

    def closing(self) -> str:
        last = named_event("message_delta", delta=self._ending(), usage=self._usage(), **self.extras())
        return last + named_event("message_stop")

    def _start_block(self, empty: Text | Reasoning | Call) -> str:
        frames = self._stop_block()
        self._index, self._open = self._index + 1, type(empty)
        return frames + named_event("content_block_start", index=self._index, content_block=_block(empty))

    def _stop_block(self) -> str:
        was_open, self._open = self._open, None
        return named_event("content_block_stop", index=self._index) if was_open else ""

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


def _block(piece: Text | Reasoning | Call) -> Json:
    match piece:
        case Text():
            return {"type": "text", "text": piece.text}
        case Reasoning():
            return {"type": "thinking", "thinking": piece.text, "signature": ""}
        case Call():
            return {"type": "tool_use", "id": new_id("toolu_"), "name": piece.name, "input": piece.arguments}


def _delta(piece: Text | Reasoning | Arguments) -> Json:
    match piece:
        case Text():
            return {"type": "text_delta", "text": piece.text}
        case Reasoning():
            return {"type": "thinking_delta", "thinking": piece.text}
        case Arguments():
            return {"type": "input_json_delta", "partial_json": piece.text}
