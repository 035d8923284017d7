"""Writes the config file that describes an appliance. It holds no secret, only where each is to be read from."""

import re
from typing import Any

import yaml

from appliance.config.declaration import ADMIN, DeclaredKey
from appliance.config.present import Present
from appliance.settings.daemon import VARIABLES
from appliance.store import StoredModel
from engine.yaml_file import FENCE, PASTED

# What the reader would tidy away, as the marks of a file that was pasted, unless it is written as an escape.
_INVISIBLE = re.compile(f"[{''.join(map(chr, PASTED))}]")


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.Node:
        is_fragile = "\t" in text or _INVISIBLE.search(text) or FENCE.search(text)
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, '"' if is_fragile else "|" if "\n" in text else None
        )


_Dumper.add_representer(str, _Dumper.represent_text)


def export(present: Present) -> str:
    origins = {place: origin.model_dump(exclude_none=True) for place, origin in present.applied.origins.items()}
    daemon: dict[str, Any] = present.launch.model_dump(exclude_none=True)
    shown = present.settings.masked()
    for name, value in present.settings:
        if value:
            plain = value if value == getattr(shown, name) else {"env": VARIABLES[name].name}
            daemon[name] = origins.get(f"daemon {name}", plain)
    keys = [
        _key(key, origin or {"sha256": key.sha256})
        for name, key in present.keys.items()
        # A key that someone chose may be short, and so could be found from its hash.
        if (origin := origins.get(f"key {name}")) or name != ADMIN
    ]
    sections = {"daemon": daemon, "keys": keys, "models": list(map(_model, present.models.values()))}
    text = yaml.dump(sections, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
    return _INVISIBLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _key(key: DeclaredKey, source: dict[str, Any]) -> dict[str, Any]:
    return {"name": key.name, "scope": key.scope} | source


def _model(model: StoredModel) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": model.name, "source": model.source, "start": model.should_run}
    parts = {"settings": model.settings, "policy": model.policy}
    return entry | {name: values for name, part in parts.items() if (values := part.model_dump(exclude_defaults=True))}
