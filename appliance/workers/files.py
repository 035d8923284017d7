"""The files that a worker depends on: its model's, and the data folder."""

from appliance.home import Home
from appliance.outage import Outage
from appliance.store import StoredModel
from engine.errors import MoeboxError
from engine.modelfile.model import open_model
from engine.modelfile.shards import named_shards
from engine.modelfile.stamps import Stamp


def require_files(model: StoredModel, home: Home) -> None:
    """A model waits for a disk that is mounted late, and for a file that is still being copied."""
    home.restore()
    try:
        open_model(model.path)
    except MoeboxError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise Outage(f"{model.path} is not there", "mount its disk, or pull the model again") from error
        raise Outage(error.cause, error.remedy) from error


class LoadedFiles:
    """A worker keeps the files that it has mapped, whatever takes their place."""

    def __init__(self, model: StoredModel) -> None:
        self._stamps = [Stamp.of(path) for path in named_shards(model.path)]

    def note(self) -> str | None:
        for stamp in self._stamps:
            if change := stamp.change():
                served = "The weights that were loaded are served until it restarts."
                outcome = "The next request fails, and restarts it." if change == "written over" else served
                return f"{stamp.path} has been {change}. {outcome}"
        return None
