"""An appliance as it stands: what a config file is compared with, and what an export is written from."""

from collections.abc import Mapping
from dataclasses import dataclass

from appliance.config.applied import Applied
from appliance.config.declaration import DeclaredKey, Launch
from appliance.settings.daemon import DaemonSettings
from appliance.store import StoredModel


@dataclass(frozen=True)
class Present:
    applied: Applied
    launch: Launch
    settings: DaemonSettings
    variables: Mapping[str, str]  # by setting, the variable that fixes it
    is_admin_key_given: bool  # in MOEBOX_API_KEY
    keys: Mapping[str, DeclaredKey]  # each with its hash
    models: Mapping[str, StoredModel]
    pulls: Mapping[str, str]  # the source of each that is unfinished
