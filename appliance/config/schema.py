"""The shape of a config file. Its settings derive from the classes that declare them, and are judged by those."""

from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from appliance.config.declaration import KeyScope
from appliance.home import RuntimeChoice
from appliance.settings.daemon import VARIABLES
from appliance.settings.policy import Policy
from engine.settings import Settings


@dataclass(frozen=True)
class Secret:
    file: str | None = None
    env: str | None = None


def _optional(name: str, kinds: Mapping[str, Any]) -> Any:
    return make_dataclass(name, [(key, kind | None, field(default=None)) for key, kind in kinds.items()], frozen=True)


if TYPE_CHECKING:
    DaemonSection = object
    SettingsSection = object
    PolicySection = object
else:
    _LAUNCH = {
        "host": Annotated[str, Field(min_length=1, max_length=255)],
        "port": Annotated[int, Field(ge=0, le=65535)],
    }
    DaemonSection = _optional(
        "DaemonSection",
        _LAUNCH | {"runtime": RuntimeChoice} | dict.fromkeys(VARIABLES, str | tuple[str, ...] | Secret),
    )
    SettingsSection = _optional(
        "SettingsSection", dict.fromkeys(Settings.model_fields, str) | {"gpus": str | tuple[str, ...]}
    )
    PolicySection = _optional(
        "PolicySection", dict.fromkeys(Policy.model_fields, str) | {"aliases": str | tuple[str, ...]}
    )


@dataclass(frozen=True)
class KeyEntry(Secret):
    name: str = field(kw_only=True)
    scope: KeyScope | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class ModelEntry:
    source: str
    name: str | None = None
    start: bool | None = None
    settings: SettingsSection = field(default_factory=SettingsSection)
    policy: PolicySection = field(default_factory=PolicySection)


@dataclass(frozen=True)
class ConfigFile:
    daemon: DaemonSection = field(default_factory=DaemonSection)
    keys: tuple[KeyEntry, ...] = ()
    models: tuple[ModelEntry, ...] = ()


def given(section: object) -> dict[str, Any]:
    return {key: value for key, value in vars(section).items() if value is not None}
