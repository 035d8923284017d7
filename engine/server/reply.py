"""The one request and the one stream of events that every protocol is an adapter over."""

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine.scheduler.request import Listener, Outcome
from engine.scheduler.sampler import Logprobs, Sampling
from engine.text.stream import TextStream
from engine.text.tokenizer import Tokenizer

HEARTBEAT_SECONDS = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # as a chat template takes them


Prompt = Chat | str | list[int]


@dataclass(frozen=True)
class Query:
    prompt: Prompt
    max_tokens: int | None
    sampling: Sampling
    stops: Sequence[str]
    stream: bool


class Heartbeat:
    """Nothing has happened for a while."""


Event = str | Heartbeat | Outcome


class Reply(Listener):
    """Carries text from the engine's thread to a request's thread, through a queue that never makes the engine wait.

    Text is made on the engine's side, so that a stop string costs no further step, and so that a reply that is not
    streamed wakes no thread until it ends: every wake takes a core from the kernels.
    """

    def __init__(self, query: Query, prompt: list[int], tokenizer: Tokenizer, disconnected: Callable[[], bool]) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._prefix = tokenizer.reply_prefix(prompt, chat=isinstance(query.prompt, Chat))
        self._text = TextStream(query.stops)
        self._disconnected = disconnected
        self._events: queue.SimpleQueue[str | Outcome] = queue.SimpleQueue()
        self._held: list[str] = []
        self._emit: Callable[[str], None] = self._events.put if query.stream else self._held.append
        self._outcome: Outcome | None = None
        self._closed = False

    def gone(self) -> bool:
        return self._closed or self._disconnected()

    def hear(self, token: int, logprobs: Logprobs | None = None) -> bool:
        if data := self._token_bytes(token):
            data, self._prefix = data.removeprefix(self._prefix), b""
        if text := self._text.push(data):
            self._emit(text)
        return self._text.stopped

    def end(self, outcome: Outcome) -> None:
        self._outcome = outcome
        if text := "".join(self._held) + self._text.flush():
            self._events.put(text)
        self._events.put(outcome)

    def __iter__(self) -> Iterator[Event]:
        """Pieces of text and heartbeats, and last the Outcome."""
        event: Event | None = None
        while not isinstance(event, Outcome):
            try:
                event = self._events.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                event = Heartbeat()
            yield event

    def close(self) -> None:
        """Cancels the request if it has not ended, and logs it."""
        self._closed = True
        outcome = self._outcome
        if outcome is None or outcome.reason == "cancelled":
            log.info("a client left, and its request was cancelled")
        elif outcome.error:
            log.info("a request failed: %s", outcome.error)
        else:
            log.info(
                "read %d tokens at %.1f tokens/s and wrote %d at %.1f tokens/s (%s)",
                *(outcome.prompt_tokens, outcome.prefill_tps),
                *(outcome.completion_tokens, outcome.decode_tps),
                outcome.reason,
            )
