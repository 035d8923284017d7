"""The config file that was applied last, as the data folder keeps it. What it names cannot be changed elsewhere."""

from pydantic import BaseModel, Field, ValidationError

from appliance.config.declaration import Declaration
from appliance.errors import Conflict
from appliance.home import Home, read_line, write_line
from engine.errors import MoeboxError

FILE = "config.json"


class Applied(Declaration):
    """It holds no secret: the daemon's settings have only their names."""

    awaited: tuple[str, ...] = Field(default=(), description="The models that are set up once they have been pulled.")

    def guard(self, name: str, before: BaseModel, after: BaseModel) -> None:
        """Refuses a change to a model's settings or policy that would go against the file."""
        owned = model.owned() if (model := self.model(name)) else {}
        for field, value in after:
            if field in owned and value not in (owned[field], getattr(before, field)):
                raise self.refusal(f"{field} of {name}")

    def refusal(self, what: str) -> Conflict:
        remedy = "change it there and run `moebox apply` on that file, or free it with `moebox apply --release`"
        return Conflict(f"{what} is set by {self.file}", remedy)


def read_applied(home: Home) -> Applied:
    file = home.path / FILE
    try:
        return Applied.model_validate_json(read_line(file) or "{}")
    except ValidationError:
        raise MoeboxError(f"{file} cannot be read", "upgrade Moebox, or delete it and apply the file again") from None


def write_applied(home: Home, applied: Applied) -> None:
    write_line(home.path / FILE, applied.model_dump_json(exclude_defaults=True))
