"""A reply in OpenAI's chat completions."""

from collections import Counter
from functools import cached_property

from engine.server.protocols.chat_request import ChatBody
from engine.server.protocols.choices import ChoicesWriter
from engine.server.protocols.writer import arguments_text, logprob, new_id
from engine.server.query import End, Event
from engine.text.dialect import call_turn
from engine.text.replies.pieces import Call, Json, Reasoning, Text


class ChatWriter(ChoicesWriter[ChatBody]):
    reads = ChatBody
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, events: list[Event]) -> Json:
        pieces = [event.piece for event in events]
        text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
        calls = [
            call_turn(new_id("call_"), each.name, arguments_text(each)) for each in pieces if isinstance(each, Call)
        ]
        message: Json = {"role": "assistant", "content": (text or None) if calls else text, "refusal": None}
        if reasoning := "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": self._logprobs(*events)}

    def opening(self) -> str:
        return "".join(self.chunk(n, {"delta": {"role": "assistant", "content": ""}}) for n in range(self.body.n))

    def event(self, event: Event) -> str:
        index, piece, _ = event
        match piece:
            case Text():
                return self.chunk(index, {"delta": {"content": piece.text}, "logprobs": self._logprobs(event)})
            case Reasoning():
                return self.chunk(index, {"delta": {"reasoning_content": piece.text}})
            case Call():
                place = {"index": self._calls[index]}
                self._calls[index] += 1
                deltas = call_turn(new_id("call_"), piece.name, ""), {"function": {"arguments": arguments_text(piece)}}
                return "".join(self.chunk(index, {"delta": {"tool_calls": [place | delta]}}) for delta in deltas)
            case End():
                return self.last_chunk(index, {"delta": {}}, piece)

    def _logprobs(self, *events: Event) -> Json | None:
        if not self.body.logprobs:
            return None
        return {"content": [logprob(score) for event in events for score in event.scores], "refusal": None}

    @cached_property
    def _calls(self) -> Counter[int]:
        """How many each choice has made."""
        return Counter()
