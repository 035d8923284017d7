"""The kinds of value in a config.json, and the refusal of one that no GGUF file can carry."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from engine.errors import MoeboxError

Count = Annotated[int, Field(gt=0, lt=2**31)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]  # stored as F32
TokenIds = Annotated[tuple[int, ...], BeforeValidator(lambda it: it if isinstance(it, list) else [it])]


def inexpressible(field: str, value: object, wanted: object) -> MoeboxError:
    return MoeboxError(
        f"in config.json, {field} is {value!r:.80}, and a GGUF file of this family can express only {wanted}",
        "choose another model",
    )
