"""Where a worker keeps its compiled GPU kernels. It can write there, so no other model may ever load from there."""

import contextlib
import hashlib
import shutil
from pathlib import Path

from appliance.home import Home
from appliance.store import StoredModel
from engine.modelfile.shards import named_shards
from engine.modelfile.stamps import Stamp


def own_kernel_cache(model: StoredModel, home: Home) -> Path:
    """The folder belongs to the model's files as they are now, since others may take their name or their place.

    It is not made here. Those of the files that this name had before are deleted.
    """
    stamps = repr([Stamp.of(path) for path in named_shards(model.path)])
    own = home.kernel_caches(model.name) / hashlib.sha256(stamps.encode(errors="replace")).hexdigest()[:32]
    with contextlib.suppress(OSError):
        for earlier in set(own.parent.iterdir()) - {own}:
            shutil.rmtree(earlier, ignore_errors=True)
    return own


def delete_kernel_caches(name: str, home: Home) -> None:
    shutil.rmtree(home.kernel_caches(name), ignore_errors=True)
