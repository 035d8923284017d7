"""The hubs that models come from. A new one is a subclass of Hub, and a line in this table."""

import contextlib
from collections.abc import Iterator

from appliance.home import Home
from appliance.library.hubs.connection import RetryPolicy
from appliance.library.hubs.hub import Hub
from appliance.library.hubs.huggingface import HuggingFace
from appliance.library.hubs.modelscope import ModelScope
from appliance.library.refs import HubName
from appliance.settings.daemon import read_settings

HUBS: dict[HubName, type[Hub]] = {"huggingface": HuggingFace, "modelscope": ModelScope}


@contextlib.contextmanager
def open_hub(name: HubName, home: Home, retry_policy: RetryPolicy) -> Iterator[Hub]:
    """Uses the token, mirror and proxy that are set now."""
    hub = HUBS[name](read_settings(home), retry_policy)
    with contextlib.closing(hub.connection):
        yield hub
