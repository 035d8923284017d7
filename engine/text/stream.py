"""A reply's text, up to its stop string."""

from collections.abc import Sequence


class TextStream:
    """Holds back whatever may yet become a stop string.

    The text ends before the stop string that is completed first, however it is cut into pushes.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = ""  # the stop string, once it has come
        self._stops = [stop for stop in stops if stop]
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
        safe = min(_first_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held, at the end of the reply."""
        held, self._held = self._held, ""
        return held


def _first_possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
