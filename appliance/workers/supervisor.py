"""Makes the store true: one keeper for each model that should run, and none for any other."""

import threading

from appliance.home import Home
from appliance.store import Store
from appliance.views import Status
from appliance.workers.keeper import Keeper, Patience
from appliance.workers.runtime import Runtime

USUAL_PATIENCE = Patience()


class Supervisor:
    def __init__(self, home: Home, store: Store, runtime: Runtime, patience: Patience = USUAL_PATIENCE) -> None:
        self._home, self._store, self._runtime, self._patience = home, store, runtime, patience
        self._changed = threading.Condition()
        self._keepers: dict[str, Keeper] = {}
        self._closed = False
        self.reconcile()

    def status(self, name: str) -> Status:
        with self._changed:
            keeper = self._keepers.get(name)
            if keeper is None:
                return Status()
            return Status(state="stopping") if keeper.stopping.is_set() else keeper.status

    def socket(self, name: str) -> str | None:
        """Where the model's worker listens, if it is ready."""
        with self._changed:
            return self._keepers[name].socket if self.status(name).state == "ready" else None

    def reconcile(self, retry: str | None = None) -> None:
        """Call after each change to the store. A failed model stays failed until it changes, or is named here."""
        with self._changed:
            wanted = {} if self._closed else {model.name: model for model in self._store.models() if model.should_run}
            for name, keeper in list(self._keepers.items()):
                outdated = keeper.model != wanted.get(name)
                if keeper.status.state == "failed":
                    if outdated or name == retry:
                        del self._keepers[name]
                elif outdated:
                    keeper.stop(self._patience.shutdown if self._closed else self._patience.stop)
            for name in wanted.keys() - self._keepers.keys():
                keeper = Keeper(wanted[name], self._runtime, self._home, self._patience)
                self._keepers[name] = keeper
                threading.Thread(target=self._keep, args=(keeper,), name=f"keep {name}", daemon=True).start()

    def wait_until_stopped(self, name: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.status(name).state != "stopping")

    def close(self) -> None:
        """Stops every worker and leaves the store as it is, so that the next daemon starts them again."""
        with self._changed:
            self._closed = True
            self.reconcile()
            self._changed.wait_for(lambda: not self._keepers)

    def _keep(self, keeper: Keeper) -> None:
        status = keeper.run()
        with self._changed:
            keeper.status = status
            if keeper.stopping.is_set():
                del self._keepers[keeper.model.name]
            self._changed.notify_all()
            self.reconcile()
