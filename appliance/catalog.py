"""The models that Moebox offers to pull."""

import functools
from importlib import resources

import yaml

from appliance.views import CatalogEntry


@functools.cache
def read_catalog() -> tuple[CatalogEntry, ...]:
    text = resources.files("profiles").joinpath("catalog.yaml").read_text(encoding="utf-8")
    return tuple(CatalogEntry.model_validate(entry) for entry in yaml.safe_load(text))
