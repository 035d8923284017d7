"""A drafter that needs no model: text that has begun to repeat itself will probably go on doing so."""

import sys
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from engine.scheduler.drafts import Guess
from engine.scheduler.job import Job

# For a match of at least this many tokens, the chance that it goes on, before this reply has shown otherwise.
PRIORS = {2: 0.25, 4: 0.5, 8: 0.7, 16: 0.85, 32: 0.92}
MEMORY = 16  # the observations that a chance is averaged over


class PromptLookup:
    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Job, History] = WeakKeyDictionary()

    def propose(self, jobs: Sequence[Job], most: int) -> list[list[Guess]]:
        histories = self._histories
        return [
            (histories.get(job) or histories.setdefault(job, History())).guess(job.tokens, min(most, job.most_drafts))
            for job in jobs
        ]


class History:
    """One job's text. It checks its guesses against what came, whether or not they ran, so it learns at no cost."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token: a string can be searched quickly, with no index to build
        self._chances = dict(PRIORS)
        self._guessed: Sequence[int] = ()
        self._matched = 0

    def guess(self, tokens: Sequence[int], most: int) -> list[Guess]:
        new = tokens[len(self._text) :]
        if self._guessed:
            self._learn(new)
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        self._matched, follows = self._search()
        self._guessed = tokens[follows : follows + most] if self._matched else ()
        return [Guess(token, self._chances[self._kind(index)]) for index, token in enumerate(self._guessed)]

    def _search(self) -> tuple[int, int]:
        """The longest ending that has occurred before, and the position after the last time that it did."""
        text, matched, follows = self._text, 0, len(self._text) - 1
        for length in PRIORS:
            if (found := text.rfind(text[-length:], 0, follows)) < 0:
                break
            matched, follows = length, found + length
        return matched, follows

    def _learn(self, new: Sequence[int]) -> None:
        for index, (guessed, came) in enumerate(zip(self._guessed, new, strict=False)):
            kind = self._kind(index)
            self._chances[kind] += ((guessed == came) - self._chances[kind]) / MEMORY
            if guessed != came:
                break

    def _kind(self, index: int) -> int:
        return max(length for length in PRIORS if length <= self._matched + index)
