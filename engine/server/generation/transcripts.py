"""Puts the tokens that were sampled back into the next prompt, so that the cached prefix holds through the reply.

A client returns a reply as JSON, and the template may write it with other spacing, another order of keys or other
tokens. The sampled tokens replace the template's only after the very same prompt, and only where both of them read as
the message that the client sent. So an edit is never undone, and what a template drops stays out.
"""

import hashlib
import json
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engine.scheduler.request import Listener, Outcome
from engine.scheduler.sampler import Logprobs
from engine.server.generation.prompts import Prepared
from engine.text.dialect import Chat
from engine.text.replies import markers_of, parser_for
from engine.text.replies.format import Thinking
from engine.text.replies.history import in_call_order
from engine.text.replies.parser import State
from engine.text.replies.pieces import Broken, Call, Json, Piece, Reasoning, Text
from engine.text.tokenizer import Tokenizer

MAX_TOKENS = 1 << 22  # 16 MiB for a model
OVERHEAD_TOKENS = 256  # what a transcript's own objects weigh
MAX_ALTERNATIVES = 16  # replies to one prompt
MAX_OPENING_TOKENS = 32  # of a prompt, from the token that opens the reply's turn


@dataclass
class _Transcript:
    index: int  # of its message in the conversation
    lead: str  # the text between the token that opens the turn and the reply, such as "assistant\n"
    tokens: "array[int]"  # all after that token
    verdict: tuple[bytes, bool] = b"", False  # on the turn that it was last compared with


class _Recorder(Listener):
    def __init__(self, inner: Listener, keep: Callable[[list[int], bool], None]) -> None:
        self._inner, self._keep = inner, keep
        self._tokens: list[int] = []
        self._was_stopped = False

    def gone(self) -> bool:
        return self._inner.gone()

    def hear(self, token: int, logprobs: Logprobs | None = None) -> bool:
        self._tokens.append(token)
        self._was_stopped = self._inner.hear(token, logprobs)
        return self._was_stopped

    def end(self, outcome: Outcome) -> None:
        if outcome.reason == "stop":  # first, since the client may answer at once
            self._keep(self._tokens, self._was_stopped)
        self._inner.end(outcome)


class Transcripts:
    """May be used from several threads. Those that were used longest ago are forgotten first."""

    def __init__(self, tokenizer: Tokenizer, marks: Collection[str], capacity: int = MAX_TOKENS) -> None:
        """`marks` are the texts of the tokens that lay out a conversation."""
        self._tokenizer, self._room = tokenizer, capacity
        spelled = ((mark, tokenizer.encode(mark, add_special=False)) for mark in marks)
        self._marks = {tokens[0]: mark for mark, tokens in spelled if len(tokens) == 1}
        self._kept: OrderedDict[bytes, list[_Transcript]] = OrderedDict()  # by the owner and the prompt before them
        self._lock = threading.Lock()

    def recording(self, listener: Listener, chat: Chat, prepared: Prepared, owner: bytes) -> Listener:
        prompt, calls = prepared.tokens, prepared.expected.calls
        if chat.prefill or not (opening := self._opening(prompt, prepared.expected.thinking)):
            return listener
        start, lead = opening
        digest = _digest_for(owner)
        digest.update(array("I", prompt[:start]))

        def keep(sampled: list[int], was_stopped: bool) -> None:
            tokens = array("I", [*prompt[start:], *sampled])
            if was_stopped and calls and not chat.parallel:  # at its one call, perhaps before it had closed their list
                rest = _unwritten(calls.layout[2], self.spell(sampled[-MAX_OPENING_TOKENS:]))
                tokens.extend(self._tokenizer.encode(rest, add_special=False))
            self._keep(digest.digest(), _Transcript(len(chat.messages), lead, tokens))

        return _Recorder(listener, keep)

    def restore(self, chat: Chat, prepared: Prepared, owner: bytes) -> list[int]:
        """The prompt's tokens, with each reply that is remembered as it was sampled."""
        if not any(message["role"] == "assistant" for message in chat.messages):
            return prepared.tokens
        written, restored = prepared.tokens, array("I")
        judge, digest, done = _Judge(chat, prepared, self._marks, self.spell), _digest_for(owner), 0
        for start in (place + 1 for place, token in enumerate(written) if token in self._marks):
            if start <= done:
                continue
            restored += (stretch := array("I", written[done:start]))
            digest.update(stretch)
            done = start
            if transcripts := self._after(digest.digest()):
                ends = (place for place in range(start, len(written)) if written[place] in self._tokenizer.end_tokens)
                turn = written[start : next(ends, start)]
                if same := next((each for each in transcripts if judge.agrees(each, turn, written[start - 1])), None):
                    restored += same.tokens
                    digest.update(same.tokens)
                    done += len(turn)
        return restored.tolist() + written[done:]

    def spell(self, tokens: Sequence[int]) -> str:
        pieces = (self._marks.get(token, "").encode() or self._tokenizer.token_bytes(token) for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def _opening(self, prompt: list[int], tags: Thinking | None) -> tuple[int, str] | None:
        """Where the reply's turn starts, and its lead. Templates open or close the reasoning only in the last turn."""
        end = self.spell(prompt[-MAX_OPENING_TOKENS:])
        tagged = 0
        if tags:
            opener, closer = re.escape(tags.opener), re.escape(tags.closer)
            alone = "" if tags.answer else rf"|{closer}\s*\Z"  # there the closer ends any message
            tagged = len(found[0]) if (found := re.search(rf"{opener}\s*(?:{closer}\s*)?\Z{alone}", end)) else 0
        for start in range(len(prompt), max(len(prompt) - MAX_OPENING_TOKENS, 0), -1):
            if prompt[start - 1] in self._marks and len(rest := self.spell(prompt[start:])) >= tagged:
                return start, rest[: len(rest) - tagged]
        return None

    def _after(self, key: bytes) -> list[_Transcript]:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key, [])

    def _keep(self, key: bytes, transcript: _Transcript) -> None:
        with self._lock:
            older = self._kept.pop(key, [])
            self._kept[key] = [transcript, *older][:MAX_ALTERNATIVES]
            self._room += _weight(older) - _weight(self._kept[key])
            while self._room < 0:
                self._room += _weight(self._kept.popitem(last=False)[1])


@dataclass
class _Judge:
    """Says whether a transcript may stand for a turn of one request's prompt."""

    chat: Chat
    prepared: Prepared
    marks: dict[int, str]
    spell: Callable[[Sequence[int]], str]

    def agrees(self, transcript: _Transcript, turn: list[int], opener: int) -> bool:
        messages, index = self.chat.messages, transcript.index
        if not turn or index >= len(messages) or messages[index]["role"] != "assistant":
            return False
        # Every later request holds this turn again, and reading it costs far more than this.
        asked = hashlib.sha256(array("I", turn).tobytes() + json.dumps(messages[index]).encode()).digest()
        if (verdict := transcript.verdict)[0] != asked:
            verdict = transcript.verdict = asked, self._agrees(transcript, turn, opener, messages[index])
        return verdict[1]

    def _agrees(self, transcript: _Transcript, turn: list[int], opener: int, message: Json) -> bool:
        texts = sampled, written = self.spell(transcript.tokens), self.spell(turn)
        opening, lead, markers = self.marks[opener], transcript.lead, "".join(markers_of(self.prepared.expected))
        # A model can be led to write another's turn, which the client never sees.
        if any(self.marks[token] not in markers for token in self.marks.keys() & set(transcript.tokens) - set(turn)):
            return False
        if not all(text.startswith(lead) and text.count(opening) == text.count(opening + lead) for text in texts):
            return False
        if any(each in written and each not in sampled for each in self._call_ids):  # a result refers to it
            return False
        calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
        thought, text, called = self._gist(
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
        return self._gist(pieces)

    def _gist(self, pieces: Sequence[Piece]) -> tuple[str, str, list[str]]:
        return (
            "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
            "".join(piece.text for piece in pieces if isinstance(piece, Text)),
            [
                self._meaning(each) if isinstance(each, Call) else ""
                for each in pieces
                if isinstance(each, Call | Broken)
            ],
        )

    def _meaning(self, call: Call) -> str:
        """Claude Code adds the defaults that a call left out."""
        known = next((tool.parameters.get("properties") for tool in self.chat.tools if tool.name == call.name), None)
        schemas = known.items() if isinstance(known, dict) else ()
        defaults = {key: each["default"] for key, each in schemas if isinstance(each, dict) and "default" in each}
        return _normal([call.name, defaults | call.arguments])


def _unwritten(ending: str, text: str) -> str:
    """What a text lacks of this ending, give or take white space."""
    return next(ending[cut:] for cut in range(len(ending), -1, -1) if text.rstrip().endswith(ending[:cut].strip()))


def _normal(value: object) -> str:
    """JavaScript writes 1.0 as 1."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def _digest_for(owner: bytes) -> "hashlib._Hash":
    return hashlib.sha256(hashlib.sha256(owner).digest())


def _weight(transcripts: list[_Transcript]) -> int:
    return sum(len(each.tokens) + OVERHEAD_TOKENS for each in transcripts)
