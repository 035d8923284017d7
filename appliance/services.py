"""All that the appliance can do. The control API and the console both call this, and nothing beneath it.

A `name` is a model's name, or the REF that it was pulled from. A refusal is a MoeboxError, whose HTTP status
`appliance.errors.status_of` gives. Only `remove` and `cancel_job` wait for the work that they ask for.
"""

import contextlib
import re
from collections.abc import Iterator

from appliance.catalog import read_catalog
from appliance.errors import NotFound
from appliance.hardware.detect import detect_machine
from appliance.hardware.probe import recalled
from appliance.hardware.profiles import choose_profile
from appliance.home import Home
from appliance.library.library import Library
from appliance.library.names import find_model, pulled_from
from appliance.library.refs import parse_ref
from appliance.planning import preview
from appliance.store import Store, StoredModel
from appliance.views import CatalogEntry, JobView, MachineView, ModelView
from appliance.workers.logs import Log
from appliance.workers.runtime import Runtime
from appliance.workers.supervisor import Supervisor
from engine.errors import escaped
from engine.modelfile.model import open_model
from engine.planner.plan import Plan
from engine.settings import Settings


class Services:
    def __init__(self, home: Home, store: Store, runtime: Runtime) -> None:
        """Takes up where the last daemon left off: pulls resume, and the models that were running start again."""
        self._home, self._store = home, store
        self._library = Library(home, store)
        self._supervisor = Supervisor(home, store, runtime)

    def close(self) -> None:
        self._supervisor.close()
        self._library.close()

    def machine(self) -> MachineView:
        machine = recalled(detect_machine(), self._home)
        return MachineView(machine=machine, profile=choose_profile(machine, self._home))

    def catalog(self) -> list[CatalogEntry]:
        models, entries = self._store.models(), []
        for entry in read_catalog():
            pulled = pulled_from(models, parse_ref(entry.ref))
            entries.append(entry.model_copy(update={"pulled_as": pulled[0].name if pulled else None}))
        return entries

    def models(self) -> list[ModelView]:
        return [self._view(model) for model in self._store.models()]

    def model(self, name: str) -> ModelView:
        return self._view(self._find(name))

    def pull(self, ref: str, name: str | None = None) -> JobView:
        """Starts a job, or joins the one that is doing the same. The model is listed once the job is done."""
        return self._library.pull(parse_ref(ref), name)

    def jobs(self) -> list[JobView]:
        """Running jobs and the latest finished ones, oldest first."""
        return self._library.jobs()

    def job(self, job_id: str) -> JobView:
        return self._library.job(job_id)

    def cancel_job(self, job_id: str) -> JobView:
        """Ends a running job, or forgets a failed one. A model of the same name is left alone."""
        return self._library.cancel(job_id)

    def plan(self, name: str) -> Plan:
        """The plan that the model runs with, or else the one that it would get now, which may not fit."""
        model = self._find(name)
        return self._supervisor.status(model.name).plan or self._preview(model, model.settings)

    def set_settings(self, name: str, settings: Settings) -> ModelView:
        """Replaces the settings, unless the model would not fit with them. A running model restarts."""
        model = self._find(name)
        if settings != model.settings:
            self._preview(model, settings).require_fit()
            self._store.set_settings(model.name, settings)
            self._supervisor.reconcile()
        return self.model(model.name)

    def start(self, name: str) -> ModelView:
        """Refuses a model that does not fit. One that has failed is tried again."""
        model = self._find(name)
        if self._supervisor.status(model.name).state in ("stopped", "failed"):
            self._preview(model, model.settings).require_fit()
        self._store.set_should_run(model.name, True)
        self._supervisor.reconcile(retry=model.name)
        return self.model(model.name)

    def stop(self, name: str) -> ModelView:
        model = self._find(name)
        self._store.set_should_run(model.name, False)
        self._supervisor.reconcile()
        return self.model(model.name)

    def remove(self, name: str) -> None:
        """Stops a model and deletes what Moebox made for it, or discards an unfinished pull of that name."""
        discarded = self._library.discard_pull(name)
        try:
            model = self._find(name)
        except NotFound:
            if discarded:
                return
            raise
        # First, so that a refusal leaves it listed, and a new pull of its name is safe while the worker stops.
        self._library.delete_file(model)
        self._store.remove_model(model.name)
        self._supervisor.reconcile()
        self._supervisor.wait_until_stopped(model.name)
        self._log(model).delete()

    def log(self, name: str) -> str:
        return _harmless(self._log(self._find(name)).read())

    def follow_log(self, name: str) -> Iterator[str]:
        """The log so far and then what is added, in whole lines, until the model is removed.

        While nothing is added it yields "" several times a second, so that the caller can see its client leave.
        """
        model = self._find(name)

        def while_listed() -> Iterator[str]:
            with contextlib.suppress(NotFound):
                for text in self._log(model).follow():
                    yield _harmless(text)
                    self._find(model.name)

        return while_listed()

    def worker_socket(self, name: str) -> tuple[ModelView, str | None]:
        """A model, and the socket that its worker listens on if it is ready."""
        model = self._find(name)
        return self._view(model), self._supervisor.socket(model.name)

    def _find(self, name: str) -> StoredModel:
        return find_model(self._store.models(), name)

    def _preview(self, model: StoredModel, settings: Settings) -> Plan:
        return preview(self._home, open_model(model.path), settings, model.name)

    def _log(self, model: StoredModel) -> Log:
        return Log(self._home.log_file(model.name))

    def _view(self, model: StoredModel) -> ModelView:
        return ModelView(
            name=model.name,
            source=model.source,
            path=str(model.path),
            size_bytes=model.size_bytes,
            architecture=model.architecture,
            settings=model.settings,
            **dict(self._supervisor.status(model.name)),
        )


def _harmless(log: str) -> str:
    """A worker's output may quote a model's file, which must not drive the reader's terminal."""
    return re.sub(r"[^\n\t]+", lambda run: escaped(run[0]), log)
