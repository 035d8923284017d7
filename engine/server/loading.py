"""From a file and a Plan to everything that serves it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from engine.backends.choice import load_backend
from engine.backends.step import Backend
from engine.families import build_graph
from engine.modelfile.mapping import Progress
from engine.modelfile.model import open_model
from engine.planner.plan import Plan
from engine.scheduler.defaults import model_sampling
from engine.scheduler.sampler import Sampling
from engine.server.generation.dialects import Dialects
from engine.server.generation.transcripts import Transcripts
from engine.settings import Settings
from engine.text.grammar import Grammars
from engine.text.quoting import Quoting
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer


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


def load_model(path: Path, plan: Plan, settings: Settings, progress: Progress) -> Loaded:
    plan.require_fit()
    model = open_model(path)
    graph = build_graph(model)
    tokenizer = Tokenizer(model.metadata)
    new_template = partial(ChatTemplate, model.metadata, settings.chat_template)
    template = new_template()
    sampling = model_sampling(model.metadata, settings)
    backend = load_backend(model, graph, plan, settings, progress)
    return Loaded(backend, tokenizer, template, backend.degraded, settings, sampling, new_template)
