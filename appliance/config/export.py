"""Writes the config file that describes an appliance. It holds no secret, only where each is to be read from."""

import re
from typing import Any

import yaml

from appliance.config.changes import CurrentState
from appliance.config.declaration import ADMIN
from appliance.settings.daemon import VARIABLES
from appliance.store import StoredModel

# YAML takes these for line breaks, unless they are written as escapes.
_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.Node:
        style = '"' if _BREAKS.search(text) else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def export(current: CurrentState) -> str:
    origins = {place: origin.model_dump(exclude_none=True) for place, origin in current.applied.origins.items()}
    daemon: dict[str, Any] = current.launch.model_dump(exclude_none=True)
    shown = current.settings.masked()
    for name, value in current.settings:
        if value:
            plain = value if value == getattr(shown, name) else {"env": VARIABLES[name].name}
            daemon[name] = origins.get(f"daemon {name}", plain)
    keys = [
        {"name": key.name, "scope": key.scope} | (origin or {"sha256": key.sha256})
        for name, key in current.keys.items()
        # A key that someone chose may be short, and so could be found from its hash.
        if (origin := origins.get(f"key {name}")) or name != ADMIN
    ]
    awaited = [model for model in current.applied.models if model.name in current.applied.awaited]
    models = [
        *map(_model, current.models.values()),
        *(each.model_dump(exclude_defaults=True) for each in awaited if each.name not in current.models),
    ]
    sections = {"daemon": daemon, "keys": keys, "models": models}
    return yaml.dump(sections, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def _model(model: StoredModel) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": model.name, "source": model.source, "start": model.should_run}
    parts = {"settings": model.settings, "policy": model.policy}
    return entry | {name: values for name, part in parts.items() if (values := part.model_dump(exclude_defaults=True))}
