"""Runs each pull as a job, in a thread of its own. A pull stays in the store until it ends, so it outlives a kill."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Iterator

from appliance.errors import Conflict, NotFound
from appliance.home import Home
from appliance.library.download import PULL_AGAIN
from appliance.library.fetch import delete_model, fetch
from appliance.library.job import Interrupted, Job
from appliance.library.names import check_name, default_name, pulled_from
from appliance.library.refs import Ref, parse_ref
from appliance.store import Store, StoredModel
from appliance.views import Failure, JobState, JobView
from engine.errors import MoeboxError
from engine.modelfile.shards import named_shards

KEPT_JOBS = 50  # finished ones
CLOSE_SECONDS = 1

log = logging.getLogger(__name__)


class Library:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._lock = threading.Lock()
        self._jobs: dict[str, Job] = {}
        self._closed = False
        with self._lock:
            for name, source in store.pulls().items():
                self._start(parse_ref(source), name)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = self._running()
        for job in running:
            job.interrupt()
        for job in running:
            job.finished.wait(CLOSE_SECONDS)

    def pull(self, ref: Ref, name: str | None) -> JobView:
        with self._lock:
            models = self._store.models()
            same = [model for model in pulled_from(models, ref) if name in (None, model.name)]
            name = same[0].name if same else check_name(default_name(ref) if name is None else name)
            for job in self._running():
                if job.view.model == name:
                    if not ref.covers(parse_ref(job.view.source)):
                        raise _taken(name, job.view.source)
                    return job.view
            if same and all(path.is_file() for path in named_shards(same[0].path)):
                job = self._add(Job(name, same[0].source))
                job.finish("done")
                return job.view
            for model in models:
                if model.name == name and not same:
                    raise _taken(name, model.source)
            # A model whose file has gone is fetched again as it was.
            return self._start(parse_ref(same[0].source) if same else ref, name).view

    def jobs(self) -> list[JobView]:
        with self._lock:
            return [job.view for job in self._jobs.values()]

    def job(self, job_id: str) -> JobView:
        return self._find(job_id).view

    def cancel(self, job_id: str) -> JobView:
        """Ends a running job, or forgets a failed one. What either has saved is deleted."""
        job = self._find(job_id)
        job.interrupt()
        job.finished.wait()
        if job.view.state == "failed":
            self._forget_failures(job.view.model)
        return job.view

    def discard_pull(self, wanted: str) -> bool:
        """Cancels the pull of this name or REF, and forgets those that have failed. Tells if there was either."""
        pulls = [job for job in self.jobs() if wanted in (job.model, job.source) and job.state != "done"]
        cancelled = [self.cancel(job.id) for job in pulls if job.state == "running"]
        forgotten = [name for name in {wanted, *(job.model for job in pulls)} if self._forget_failures(name)]
        return bool(cancelled or forgotten)

    def delete_file(self, model: StoredModel) -> None:
        """Only a file that Moebox made has a QUANT in its source. The user's own is never deleted."""
        if parse_ref(model.source).quant:
            with _deleting():
                delete_model(self._home.model_file(model.name))

    def _forget_failures(self, name: str) -> bool:
        """Tells if there was a failed job of this name, or bytes that one saved, perhaps under an earlier daemon."""
        folder = self._home.download_folder(name)
        with self._lock, _deleting():
            jobs = [job.view for job in self._jobs.values() if job.view.model == name]
            has_saved = folder.exists() and all(job.state != "running" for job in jobs)
            if has_saved:
                shutil.rmtree(folder)
            failed = [self._jobs.pop(job.id) for job in jobs if job.state == "failed"]
        return has_saved or bool(failed)

    def _find(self, job_id: str) -> Job:
        if job := self._jobs.get(job_id):
            return job
        raise NotFound(f"there is no job {job_id!r:.80}", "list the jobs; they get new ids when the daemon restarts")

    def _running(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.finished.is_set()]

    def _add(self, job: Job) -> Job:
        for old in [key for key, each in self._jobs.items() if each.finished.is_set()][:-KEPT_JOBS]:
            del self._jobs[old]
        self._jobs[job.view.id] = job
        return job

    def _start(self, ref: Ref, name: str) -> Job:
        self._store.add_pull(name, str(ref))
        job = self._add(Job(name, str(ref)))
        threading.Thread(target=self._run, args=(job, ref, name), name=f"pull {name}", daemon=True).start()
        return job

    def _run(self, job: Job, ref: Ref, name: str) -> None:
        state, failure = self._attempt(job, ref, name)
        try:
            if state == "done" or not self._closed:  # otherwise the next daemon resumes it
                if state != "failed":  # first, since the store may need the space
                    shutil.rmtree(self._home.download_folder(name), ignore_errors=True)
                self._store.remove_pull(name)
        except MoeboxError as error:
            log.warning("the next daemon will try the pull of %s again: %s", ref, error)
        finally:
            log.info("the pull of %s ended: %s", ref, failure.cause if failure else state)
            for warning in job.view.warnings:
                log.warning("%s: %s", name, warning)
            with self._lock:
                job.finish(state, failure)

    def _attempt(self, job: Job, ref: Ref, name: str) -> tuple[JobState, Failure | None]:
        try:
            got = fetch(ref, self._home.download_folder(name), self._home.model_file(name), job)
            self._store.add_model(StoredModel(name, str(got.source), got.path, got.size_bytes, got.architecture))
        except Interrupted:
            return "cancelled", None
        except MoeboxError as error:
            return "failed", Failure.of(error)
        except OSError as error:
            cause = f"cannot use {error.filename or self._home.path} ({error.strerror or error})"
            return "failed", Failure(cause=cause, remedy=f"check the free space and the permissions, and {PULL_AGAIN}")
        except Exception as error:
            log.exception("the pull of %s met a bug", ref)
            return "failed", Failure.of_bug(error)
        return "done", None


@contextlib.contextmanager
def _deleting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot delete {error.filename} ({error.strerror})"
        raise MoeboxError(cause, "make the data folder writable, and try again") from error


def _taken(name: str, source: str) -> Conflict:
    return Conflict(f"the name {name} is taken by {source}", "give this one another name, or remove that one")
