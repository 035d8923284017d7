"""A reply's text, up to its stop string."""

import bisect
from collections.abc import Sequence


class TextStream:
    """Holds back whatever may yet become a stop string.

    The text ends before the stop string that is completed first, however it is cut into pushes.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = ""  # the stop string, once it has come
        self._stops = sorted(filter(None, stops))
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (_, start, self.stopped), self._held = min(found), ""
            return text[:start]
        safe = next((start for start in range(len(text)) if self._may_become_stop(text, start)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held, at the end of the reply."""
        held, self._held = self._held, ""
        return held

    def _may_become_stop(self, text: str, start: int) -> bool:
        if len(text) - start >= self._longest:
            return False
        place = bisect.bisect_left(self._stops, text[start:])
        return place < len(self._stops) and self._stops[place].startswith(text[start:])
