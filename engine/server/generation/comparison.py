"""Whether a reply that a client sent back is one that was sampled."""

import hashlib
import json
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engine.server.generation.prompts import Prepared
from engine.text.dialect import Chat
from engine.text.replies import parser_for
from engine.text.replies.history import in_call_order
from engine.text.replies.parser import State
from engine.text.replies.pieces import Broken, Call, Json, Piece, Reasoning, Text


@dataclass
class Transcript:
    index: int  # of its message in the conversation
    lead: str  # the text between the token that opens the turn and the reply, such as "assistant\n"
    tokens: "array[int]"  # all after that token
    cached: tuple[bytes, bool] = b"", False  # the digest of the turn last compared with it, and the result


@dataclass
class Comparer:
    """Says whether a transcript may stand for a turn of one request's prompt."""

    chat: Chat
    prepared: Prepared
    marks: dict[int, str]
    spell: Callable[[Sequence[int]], str]

    def matches(self, transcript: Transcript, turn: list[int], opener: int) -> bool:
        messages, index = self.chat.messages, transcript.index
        if not turn or index >= len(messages) or messages[index]["role"] != "assistant":
            return False
        # Every later request holds this turn again, and reading it costs far more than this.
        asked = hashlib.sha256(array("I", turn).tobytes() + json.dumps(messages[index]).encode()).digest()
        if (cached := transcript.cached)[0] != asked:
            cached = transcript.cached = asked, self._matches(transcript, turn, opener, messages[index])
        return cached[1]

    def _matches(self, transcript: Transcript, turn: list[int], opener: int, message: Json) -> bool:
        texts = sampled, written = self.spell(transcript.tokens), self.spell(turn)
        opening, lead, markers = self.marks[opener], transcript.lead, "".join(self.prepared.expected.markers)
        # A model can be led to write another's turn, which the client never sees.
        if any(self.marks[token] not in markers for token in self.marks.keys() & set(transcript.tokens) - set(turn)):
            return False
        if not all(text.startswith(lead) and text.count(opening) == text.count(opening + lead) for text in texts):
            return False
        if any(each in written and each not in sampled for each in self._call_ids):  # a result refers to it
            return False
        calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
        thought, text, called = self._contents(
            [Reasoning(message.get("reasoning_content", "")), Text(message["content"]), *calls]
        )
        was_thought, was_text, was_called = self._read(sampled.removeprefix(lead))
        is_thought, is_text, is_called = self._read(written.removeprefix(lead))
        return (
            called == was_called == is_called
            and (thought.strip(), text.strip()) == (is_thought.strip(), is_text.strip())
            and thought in (was_thought, was_thought.strip())  # clients may trim
            and text in (was_text, was_text.strip())
        )

    @cached_property
    def _call_ids(self) -> list[str]:
        calls = self.prepared.expected.calls
        messages = calls.history(in_call_order(self.chat.messages)) if calls else []
        return [call["id"] for message in messages for call in message.get("tool_calls", ())]

    def _read(self, text: str) -> tuple[str, str, list[str]]:
        tools = {tool.name: tool for tool in self.chat.tools}
        free = replace(self.prepared.expected, start=State.START, tools=tools, parallel=True, allowed=None)
        pieces: list[Piece] = []
        if not (parser := parser_for(replace(free, may_think=True), self.prepared.controls, pieces.append)):
            return "", text, []
        parser.push(text)
        parser.finish()
        return self._contents(pieces)

    def _contents(self, pieces: Sequence[Piece]) -> tuple[str, str, list[str]]:
        return (
            "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
            "".join(piece.text for piece in pieces if isinstance(piece, Text)),
            [
                self._canonical_call(each) if isinstance(each, Call) else ""
                for each in pieces
                if isinstance(each, Call | Broken)
            ],
        )

    def _canonical_call(self, call: Call) -> str:
        """Claude Code adds the defaults that a call left out."""
        known = next((tool.parameters.get("properties") for tool in self.chat.tools if tool.name == call.name), None)
        schemas = known.items() if isinstance(known, dict) else ()
        defaults = {key: each["default"] for key, each in schemas if isinstance(each, dict) and "default" in each}
        return _canonical_json([call.name, defaults | call.arguments])


def _canonical_json(value: object) -> str:
    """JavaScript writes 1.0 as 1."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)
