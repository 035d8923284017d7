"""One model in service: the thread that loads it and then runs its steps, and the way in for requests."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from engine.backends.cuda.device import GpuError, VramTaken
from engine.backends.step import Backend
from engine.errors import MoeboxError
from engine.modelfile.mapping import Progress
from engine.modelfile.stamps import FileChanged
from engine.planner.plan import Plan
from engine.scheduler.generator import Generator
from engine.scheduler.request import ContextError, Listener, QueueFullError, Request
from engine.scheduler.sampler import Sampling
from engine.server.errors import CONTEXT_EXCEEDED, ApiError
from engine.server.generation.choice import Choice
from engine.server.generation.dialects import Dialects
from engine.server.generation.enforcement import enforced
from engine.server.generation.prompts import Prepared, prepare, schema_refusals
from engine.server.generation.query import Prompt, Query
from engine.server.generation.reply import Reply
from engine.server.generation.transcripts import Transcripts
from engine.server.sharing.core_locks import CoreLocks
from engine.server.sharing.lanes import Lanes, require_client
from engine.server.sharing.tenants import cache_salt
from engine.server.spec import DRAIN_SECONDS, Activity, Fault, WorkerStatus
from engine.server.stats.meter import Meter
from engine.settings import Settings
from engine.text.dialect import Chat, ToolsError
from engine.text.grammar import Grammar, Grammars
from engine.text.quoting import Quoting
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from engine.version import build

LAST_STEP_SECONDS = 2  # how long past the drain `stop` waits for a step, or a load, that is under way
REPORT = "start the model again, and report this with its log"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    backend: Backend
    tokenizer: Tokenizer
    template: ChatTemplate
    degraded: tuple[str, ...] = ()
    settings: Settings = field(default_factory=Settings)
    sampling: Sampling = field(default_factory=Sampling)  # for what a request leaves out
    new_template: Callable[[], ChatTemplate] | None = None  # without it, tenants share one sandbox

    @cached_property
    def dialects(self) -> Dialects:
        return Dialects(self.template, self.new_template or (lambda: self.template), self.settings.reasoning)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer)

    @cached_property
    def quoting(self) -> Quoting:
        return Quoting(self.tokenizer, self.template)

    @cached_property
    def transcripts(self) -> Transcripts:
        return Transcripts(self.tokenizer, self.quoting.marks)


def _requests(
    prepared: Prepared, grammar: Grammar | None, loaded: Loaded, reply: Reply, owner: bytes
) -> Iterator[Request]:
    """One for each choice."""
    query = reply.query
    sampling, size = replace(loaded.sampling, **query.sampling), loaded.tokenizer.size
    if (token := max(sampling.logit_bias, default=0)) >= size:
        raise ApiError(
            400, "invalid_value", f"logit_bias holds token {token}", f"use tokens below {size}", "logit_bias"
        )
    for index in range(query.choices):
        choice = Choice(index, query, prepared, loaded.tokenizer, reply.send, reply.count, reply.gone)
        listener: Listener = choice
        if isinstance(query.prompt, Chat):
            listener = loaded.transcripts.recording(choice, query.prompt, prepared, owner)
        yield Request(
            prepared.tokens,
            query.max_tokens or loaded.settings.max_new_tokens,
            sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index),
            listener,
            query.logprobs,
            choice.within_budget(grammar.copy() if grammar else None),
        )


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except QueueFullError as error:
        raise ApiError(429, "queue_full", error.cause, error.remedy) from error
    except ToolsError as error:
        raise ApiError(400, "unsupported_parameter", error.cause, error.remedy, "tools") from error
    except MoeboxError as error:
        code = CONTEXT_EXCEEDED if isinstance(error, ContextError) else "invalid_prompt"
        raise ApiError(400, code, error.cause, error.remedy) from error


def _stopping() -> ApiError:
    return ApiError(503, "model_stopping", "the model is stopping", "try again once it has been started")


def _fault(error: Exception) -> Fault | None:
    if isinstance(error, GpuError):
        return "vram_taken" if isinstance(error, VramTaken) else "cuda"
    return "file" if isinstance(error, FileChanged) else None


class Service:
    def __init__(
        self, name: str, plan: Plan, load: Callable[[Progress], Loaded], turns: CoreLocks | None = None
    ) -> None:
        self.name = name
        self.plan = plan
        self.created = int(time.time())
        self.status = WorkerStatus(state="loading", version=build(), has_tenants=True)
        self._load, self._turns = load, turns
        self._serving: tuple[Loaded, Generator] | None = None
        self._meter: Meter | None = None
        self._failure: MoeboxError | None = None
        self._deadline = math.inf  # finite once it is stopping
        self._door = threading.Lock()  # no request gets in after the deadline is set, when none might run it
        self._writing, self._compiling = Lanes(), Lanes()  # apart, so that a chat never waits for a schema
        self._work, self._settled, self._ended = threading.Event(), threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="engine", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self) -> None:
        """Raises the cause if the load fails."""
        self._settled.wait()
        if self._serving is None:
            raise self._failure or _stopping()

    def wait_until_ended(self) -> None:
        """Unless `stop` is called, only a crash ends a model that is ready."""
        self._ended.wait()

    def stop(self) -> None:
        """Refuses new requests, and gives the others time to finish."""
        self._close_door(DRAIN_SECONDS if self._serving else 0)
        self._work.set()
        self._ended.wait(self._deadline - time.monotonic() + LAST_STEP_SECONDS)

    def require_ready(self) -> tuple[Loaded, Generator]:
        if self._failure:
            raise ApiError(503, "model_failed", self._failure.cause, self._failure.remedy)
        if self._deadline < math.inf:
            raise _stopping()
        if self._serving is None:
            raise ApiError(503, "model_loading", "the model is still loading", "try again once /health answers 200")
        return self._serving

    def activity(self) -> Activity:
        return self._meter.read() if self._meter else Activity()

    def prepare(
        self, prompt: Prompt, disconnected: Callable[[], bool], tenant: bytes = b"", salt: str = ""
    ) -> Prepared:
        """Renders and tokenises a prompt in its tenant's turn, or raises an ApiError."""
        with _refusals(), self._writing.of(tenant, disconnected):
            loaded, _ = self.require_ready()
            with loaded.dialects.borrowed() as dialect:
                prepared = prepare(prompt, loaded.tokenizer, dialect, loaded.quoting, self.plan.context)
            if not isinstance(prompt, Chat):
                return prepared
            restored = loaded.transcripts.restore(prompt, prepared, cache_salt(tenant, salt))
            return replace(prepared, tokens=restored) if len(restored) < self.plan.context else prepared

    def ask(self, query: Query, disconnected: Callable[[], bool], tenant: bytes = b"") -> Reply:
        """Queues a request, or raises an ApiError. The caller closes the reply."""
        loaded, _ = self.require_ready()
        salt = cache_salt(b"" if loaded.settings.share_cache else tenant, query.cache_salt)
        with _refusals(), ExitStack() as undo:
            prepared, grammar = self.prepare(query.prompt, disconnected, tenant, query.cache_salt), None
            unchecked: list[str] = []
            if prepared.grammar and isinstance(query.prompt, Chat):
                compiled = partial(loaded.grammars.lark, salt=salt, check=partial(require_client, disconnected))
                with self._compiling.of(tenant, disconnected), schema_refusals():
                    grammar, unchecked = enforced(query.prompt, prepared, compiled)
            query = replace(query, warnings=(*query.warnings, *prepared.warnings, *unchecked))
            reply = Reply(query, len(prepared.tokens), disconnected)
            # Transcripts are their key's alone, also where keys share the cache.
            choices = _requests(prepared, grammar, loaded, reply, cache_salt(tenant, query.cache_salt))
            requests = [replace(each, tenant=tenant, salt=salt) for each in choices]
            undo.callback(reply.cancel)  # the queue may have room for only some of the choices
            self.submit(requests)
            undo.pop_all()
        for warning in query.warnings:
            log.warning("%s", warning)
        return reply

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues requests that are already tokens, or raises an ApiError."""
        with _refusals(), self._door:
            _, generator = self.require_ready()
            assert self._meter
            for request in requests:
                self._meter.track(generator.submit(request))
                self._work.set()

    def _run(self) -> None:
        try:
            loaded = self._load(self._report_progress)
            generator = Generator(loaded.backend, self.plan, loaded.tokenizer.end_tokens)
            self._meter = Meter(loaded.backend, self.plan.page_tokens)
            self._serving = loaded, generator
            self._report(state="ready", loaded_bytes=self.status.total_bytes, degraded=loaded.degraded)
            for cause in loaded.degraded:
                log.warning("degraded: %s", cause)
            log.info("%s is ready, with a context of %d tokens", self.name, self.plan.context)
            self._settled.set()
            self._run_steps(generator, self._meter)
        except Exception as error:
            self._fail(error)
        finally:
            if self._turns:
                self._turns.close()
            self._close_door(0)
            self._settled.set()
            if self._serving:
                loaded, generator = self._serving
                generator.abort(self._failure or _stopping())
                loaded.dialects.close()
            self._ended.set()

    def _run_steps(self, generator: Generator, meter: Meter) -> None:
        while (deadline := self._deadline) > time.monotonic():
            if self._turns:
                self._turns.take()
            if generator.step():
                meter.steps += 1
                continue
            if deadline < math.inf:
                return
            if self._turns:
                self._turns.leave()
            self._work.wait()
            self._work.clear()

    def _close_door(self, grace: float) -> None:
        with self._door:
            self._deadline = min(self._deadline, time.monotonic() + grace)

    def _report_progress(self, done: int, total: int) -> None:
        if self._deadline < math.inf:
            raise _stopping()
        self._report(loaded_bytes=done, total_bytes=total, load_steps=self.status.load_steps + 1)

    def _fail(self, error: Exception) -> None:
        fault = _fault(error)
        if not isinstance(error, MoeboxError) or (self._serving and not fault):
            log.error("the engine crashed", exc_info=error)
            error = MoeboxError(f"the engine crashed with {error!r:.300}", REPORT)
        elif self._serving:
            log.error("%s", error)
        self._failure = error
        self._report(state="failed", cause=error.cause, remedy=error.remedy, fault=fault)

    def _report(self, **changes: object) -> None:
        self.status = self.status.model_copy(update=changes)
