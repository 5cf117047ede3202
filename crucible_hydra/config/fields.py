"""The types that config sections are written in."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from crucible_hydra.config.keys import Trait


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a whole number")
    return value


Mode = Literal["min", "max"]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_boolean)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Paths = str | list[str]
"""A file, a glob, `hf:ID[:SUBSET]@SPLIT`, or a list of these."""
Plugin = str | dict[str, Any]
"""A built-in name or `module.attribute`, or a mapping of `name` and its arguments."""

T = TypeVar("T")
Text = Annotated[T, Trait.TEXT]
Adjustable = Annotated[T, Trait.RUN_MAY_CHANGE]
"""On a resume."""
Incidental = Annotated[T, Trait.RUN_MAY_CHANGE, Trait.SWEEP_MAY_CHANGE]
"""No part of what a run or a sweep is."""
Shared = Annotated[T, Trait.SHARED_BY_TRIALS]
Companion = Annotated[T, Trait.COMPANION]
Inherited = Annotated[T, Trait.INHERITED]


@dataclass(frozen=True)
class Earlier:
    """Marks a key whose default is not what an earlier release did, with the value that says what that was.

    A stored config that lacks the key gets this value. Stored work that is continued keeps the value that it has.
    """

    value: Any


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
