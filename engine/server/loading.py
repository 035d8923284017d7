"""From a file and a Plan to everything that serves it."""

from functools import partial
from pathlib import Path

from engine.backends.choice import load_backend
from engine.families import build_graph
from engine.modelfile.mapping import Progress
from engine.modelfile.model import open_model
from engine.planner.plan import Plan
from engine.scheduler.defaults import model_sampling
from engine.server.service import Loaded
from engine.settings import Settings
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer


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
