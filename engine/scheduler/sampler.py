"""Turns a row of logits into one request's next token."""

import math
import random
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu import _native
from engine.backends.step import Logits
from engine.errors import GrammarError, MoeboxError
from engine.scheduler.draw import FLOORS, Distribution, top

COLDEST = 1e-5  # a lower temperature is greedy, so that dividing by it cannot overflow
STRONGEST_REPETITION = 1e6  # likewise
LEAST_LOGPROB = -9999.0  # JSON has no infinity
SAMPLERS = ("top_n_sigma", "temperature", "top_k", "top_p", "min_p")  # the last four in transformers' order

_KERNELS = _native.Kernels(_native.available_isas()[0])  # numpy takes three passes and a temporary row


@dataclass(frozen=True)
class Sampling:
    """The bias, the penalties and any constraint come first, and then `samplers`. Tokens that tie at a cut stay."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0  # taken from the logit of each token that is in the reply
    frequency_penalty: float = 0.0  # the same, once for each time that it is there
    repetition_penalty: float = 1.0  # above 0; shrinks the logit of each token in the prompt or the reply
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added to the logits of these tokens
    suppressed: tuple[int, ...] = ()  # never drawn, whatever the bias
    repeat_last_n: int = -1  # the penalties see only so many of the latest tokens; -1 is all
    top_n_sigma: float = 0.0  # keeps logits within so many standard deviations of the largest; 0 or less keeps all
    samplers: tuple[str, ...] | None = None  # those of SAMPLERS that apply, in order; None is all, as they stand


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own natural log-probabilities, before any penalty, bias, constraint, temperature or cut."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), the likeliest first


class Constraint(Protocol):
    """Which tokens may come next in one reply. It is called on the generator's thread, and may raise MoeboxError."""

    def allowed(self) -> NDArray[np.uint8] | None:
        """Token t is allowed if bit t % 8 of byte t // 8 is set. None allows them all."""

    def accept(self, token: int) -> None:
        """Takes each token but an end token."""


class NotFiniteError(MoeboxError):
    def __init__(self) -> None:
        super().__init__(
            "the model produced NaN or infinite logits",
            "its weights may be damaged, so download or convert it again, or try another quantisation",
        )


class Sampler:
    """One request's sampler. It has its own random numbers, so its neighbours in a batch cannot change its draws."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = ()) -> None:
        self._sampling = sampling
        self._order = SAMPLERS if sampling.samplers is None else sampling.samplers
        picks = {
            "temperature": sampling.temperature < COLDEST,
            "top_k": sampling.top_k == 1,
            "top_p": not sampling.top_p,
        }
        self._greedy = any(map(picks.get, self._order))
        # Random would take a negative seed for its absolute value.
        self._uniform = random.Random(None if sampling.seed is None else sampling.seed % 2**64).random
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        self._penalties = _Penalties(sampling, prompt) if penalised else None
        biases = {**sampling.logit_bias, **dict.fromkeys(sampling.suppressed, -math.inf)}
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)

    def sample(self, logits: Logits, allowed: NDArray[np.uint8] | None = None) -> int:
        """Leaves `logits` as they are. `allowed` is a Constraint's mask."""
        penalties, candidates = self._penalties, None
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits.item(best)):
            raise NotFiniteError
        if penalties or len(self._biased) or allowed is not None:
            if penalties or len(self._biased):
                logits = self._adjusted(logits)
            if allowed is not None:
                candidates = np.unpackbits(allowed, count=len(logits), bitorder="little").view(bool).nonzero()[0]
                logits = logits.take(candidates)
            if not len(logits) or logits.item(best := int(logits.argmax())) == -math.inf:
                raise GrammarError("no token that may be drawn can continue the reply", "loosen it, or `logit_bias`")
        if not self._greedy:
            best = self._draw(logits, logits.item(best))
        token = best if candidates is None else candidates.item(best)
        if penalties:
            penalties.count(token)
        return token

    def _draw(self, logits: Logits, peak: float) -> int:
        sampling = self._sampling
        if self._order == SAMPLERS and sampling.top_n_sigma <= 0:
            distribution = Distribution(logits, peak, sampling.temperature, sampling.top_k)
            return distribution.draw(self._uniform, sampling.top_p, sampling.min_p)
        tokens, temperature = np.isfinite(logits).nonzero()[0], 1.0
        logits = logits[tokens]
        for name in self._order:
            if name == "temperature":
                temperature *= sampling.temperature
            elif (floor := FLOORS[name](logits, getattr(sampling, name), temperature)) > logits.min().item():
                kept = (logits >= floor).nonzero()[0]
                tokens, logits = tokens[kept], logits[kept]
        return tokens.item(Distribution(logits, peak, temperature, 0).draw(self._uniform, 1, 0))

    def _adjusted(self, logits: Logits) -> Logits:
        logits = logits.copy()
        if len(self._biased):
            if not 0 <= self._biased.min() <= self._biased.max() < len(logits):
                raise MoeboxError("logit_bias names a token that the model lacks", f"use 0 to {len(logits) - 1}")
            logits[self._biased] += self._biases
        if self._penalties:
            self._penalties.apply(logits)
        return logits


class _Penalties:
    """Touches only the logits of the tokens that have occurred."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        self._repetition = min(max(sampling.repetition_penalty, 1 / STRONGEST_REPETITION), STRONGEST_REPETITION)
        self._window = sampling.repeat_last_n
        prompt = prompt if self._repetition != 1 else ()
        prompt = prompt if self._window < 0 else prompt[max(0, len(prompt) - self._window) :]
        # The tokens in the window, each with whether it is the reply's.
        self._recent = deque((token, False) for token in (prompt if self._window >= 0 else ()))
        self._seen, self._replied = Counter(prompt), Counter[int]()
        self._slots = {token: slot for slot, token in enumerate(self._seen)}
        self._tokens = np.array(list(self._slots), np.intp)
        self._factors = np.full(len(self._slots), self._repetition, np.float32)
        self._costs = np.zeros(len(self._slots), np.float32)

    def apply(self, logits: Logits) -> None:
        seen = logits[self._tokens]
        if self._repetition != 1:
            seen = np.where(seen > 0, seen / self._factors, seen * self._factors)
        logits[self._tokens] = seen - self._costs

    def count(self, token: int) -> None:
        if token not in self._slots:
            self._slots[token] = len(self._slots)
            self._tokens = np.append(self._tokens, token)
            self._factors, self._costs = (np.append(each, np.float32(0)) for each in (self._factors, self._costs))
        self._add(token, True, 1)
        if self._window >= 0:
            self._recent.append((token, True))
            if len(self._recent) > self._window:
                self._add(*self._recent.popleft(), -1)

    def _add(self, token: int, is_replied: bool, times: int) -> None:
        self._seen[token] += times
        self._replied[token] += times * is_replied
        slot, replied = self._slots[token], self._replied[token]
        self._factors[slot] = self._repetition if self._seen[token] else 1
        self._costs[slot] = self._frequency * replied + self._presence * bool(replied)


def log_probabilities(logits: Logits, token: int, alternatives: int) -> Logprobs:
    count = min(alternatives, len(logits))
    likeliest = top(logits, max(1, count))
    likeliest = likeliest[np.argsort(-logits[likeliest], kind="stable")]
    peak = logits.item(likeliest[0])
    total = peak + math.log(_KERNELS.sum_of_exponentials(logits, peak))

    def of(token: int) -> float:
        return max(logits.item(token) - total, LEAST_LOGPROB)

    return Logprobs(of(token), tuple((each, of(each)) for each in likeliest[:count].tolist()))
