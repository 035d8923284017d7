"""When a model loads and unloads, and what else it is called. Unlike its settings, none of this reaches a worker."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.errors import MoeboxError

MAX_ALIASES = 32
MAX_IDLE_SECONDS = 365 * 86400
UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: object) -> object:
    if not isinstance(value, str | bool):
        return value
    if value == "never":
        return None
    if not (found := re.fullmatch(r"([0-9]{1,9}) ?([smhd]?)", str(value).strip())):
        raise ValueError("it should be a time such as 90s, 15m or 2h, or never")
    return int(found[1]) * UNIT_SECONDS[found[2]]


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    on_demand: bool = Field(default=True, description="A request starts it, if it is stopped.")
    pinned: bool = Field(default=False, description="It is never unloaded to make room for another model.")
    idle_unload: Annotated[Annotated[int, Field(ge=1, le=MAX_IDLE_SECONDS)] | None, BeforeValidator(_seconds)] = Field(
        default=None, description="It is unloaded after so many seconds with no request, and the next one loads it."
    )
    aliases: Annotated[tuple[str, ...], AfterValidator(lambda names: tuple(dict.fromkeys(names)))] = Field(
        default=(), max_length=MAX_ALIASES, description="Other names that it answers to."
    )


def parse_policy(values: Mapping[str, object]) -> Policy:
    """Checks a policy that a user typed, and explains the first mistake."""
    try:
        return Policy.model_validate(values)
    except ValidationError as error:
        mistake = error.errors()[0]
    name = str(mistake["loc"][0])
    if name not in Policy.model_fields:
        raise MoeboxError(f"a policy has no {name!r:.80}", f"use one of {', '.join(Policy.model_fields)}")
    rule = mistake["msg"].removeprefix("Value error, ").replace("Input", "it", 1).replace("tuple", "list")
    raise MoeboxError(f"{name} cannot be {mistake['input']!r:.80}", rule)
