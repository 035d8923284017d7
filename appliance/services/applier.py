"""Writes a declaration into the data folder. It needs no supervisor, so a daemon can do it before any model loads."""

import logging

from appliance.config.applied import Applied, read_applied, write_applied
from appliance.config.changes import Changes, CurrentState
from appliance.config.declaration import Declaration, Launch
from appliance.home import Home, key_from_environment
from appliance.library.unfinished import all_records
from appliance.services.keys import KeyService
from appliance.services.settings import SettingsService
from appliance.settings.daemon import given_variables
from appliance.store import Store, StoredModel

log = logging.getLogger(__name__)


class Applier:
    def __init__(self, home: Home, store: Store, settings: SettingsService, keys: KeyService, launch: Launch) -> None:
        self._home, self._store, self._settings, self._keys, self._launch = home, store, settings, keys, launch
        self.applied = read_applied(home)

    def current_state(self) -> CurrentState:
        return CurrentState(
            applied=self.applied,
            launch=self._launch,
            settings=self._settings.current,
            variables=given_variables(),
            is_admin_key_given=bool(key_from_environment()),
            keys=self._keys.hashed(),
            models={model.name: model for model in self._store.models()},
            pulls={record.name: record.source for record in all_records(self._home)},
        )

    def write(self, declaration: Declaration, changes: Changes) -> None:
        """The record comes last, so that after a kill the same file finishes the work."""
        if changes.settings:
            self._settings.declare(changes.settings)
        self._keys.declare(changes.keys, changes.revoked)
        for model in changes.models:
            self.write_model(model)
        owned = {name: "" for name in declaration.settings if name not in changes.unowned}
        kept = declaration.without_secrets().model_copy(update={"settings": owned})
        self.record(Applied(**vars(kept), awaited=tuple(changes.awaited)))
        for change in changes.summary:
            log.info("%s: %s", declaration.file, change)

    def write_model(self, model: StoredModel) -> None:
        self._store.add_model(model)
        self._store.set_settings(model.name, model.settings)
        self._store.set_policy(model.name, model.policy)
        self._store.set_should_run(model.name, model.should_run)

    def record(self, applied: Applied) -> None:
        if applied != self.applied:
            write_applied(self._home, applied)
            self.applied = applied
