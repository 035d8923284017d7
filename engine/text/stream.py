"""A reply's bytes, as text that can be sent at once."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an unfinished character, and whatever may yet become a stop string.

    The text ends before the stop string that is completed first, however the bytes are cut into pushes.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data)
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_first_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held, at the end of the reply. A character that was cut short is dropped."""
        held, self._held = self._held, ""
        return held


def _first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
