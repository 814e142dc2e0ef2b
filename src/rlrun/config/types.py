"""The value types that every section of the config is built from."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Flag, auto
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from rlrun.runtime.duration import as_slurm_time, seconds_in


class Mark(Flag):
    """A property of a key, written on its field with `Annotated`. A mark on a section applies to all its keys.

    A key without a mark is in the run's id, needs a cell in every support table, and is maths to `rlrun diff`.
    """

    NO_ID = auto()
    """Its value is not hashed into the run's id."""
    NO_CELL = auto()
    """Support tables have no cell for it: rlrun acts on it, or a check of its own covers it."""
    NO_MATHS = auto()
    """It changes only speed, memory, bookkeeping or which framework runs."""
    ALWAYS_MATHS = auto()
    """`rlrun diff` counts it as maths, whether or not its value is in the id."""
    NO_REPLAY = auto()
    """`train --from` does not take it from the recorded run."""
    PORTABLE = auto()
    """It means nothing to a framework's native env."""
    PATH = auto()
    """It is a path, and is made absolute."""
    PATH_OR_NAME = auto()
    """It is a path, unless it reads as a hub name or a built-in's name."""
    MAPPING = auto()
    """Its value may be a mapping, whose entries are keys too, and merge across layers."""

    BOOKKEEPING = NO_ID | NO_CELL | NO_MATHS
    """A label, or a setting that leaves the result alone."""
    SITE = BOOKKEEPING | NO_REPLAY
    """It belongs to the site, and not to the experiment."""
    PLACEMENT = NO_CELL | NO_MATHS
    """It says where a run trains, or with what. That is part of the id."""
    MEMORY_ONLY = NO_ID | NO_MATHS
    """It may change on a resume, to make the run fit."""
    BY_CONTENT = NO_ID | NO_CELL
    """The id holds a digest of the data or code that it selects, in place of its value."""
    REWARD_LIMIT = BOOKKEEPING | PORTABLE
    """It may change on a resume, so that a run whose reward proved slow or unreliable can be given more."""


def _digits_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _whole_float_as_int(value: object) -> object:
    return int(value) if type(value) is float and value.is_integer() else value


def _one_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _count_or_all(value: object) -> object:
    value = _whole_float_as_int(value)
    if value != "all" and not (type(value) is int and value >= 0):
        raise PydanticCustomError("count_or_all", "a whole number from 0, or all")
    return value


def _as_slurm_time(value: object) -> str:
    seconds = seconds_in(str(value)) if type(value) in (str, int) and len(str(value)) < 40 else None
    if not seconds:
        raise PydanticCustomError("duration", "a time above 0, such as 4:00:00, 1-00:00:00, 4h or 90 (minutes)")
    return as_slurm_time(seconds)


Text = Annotated[str, Field(min_length=1), BeforeValidator(_digits_as_text)]
Texts = Annotated[list[Text], BeforeValidator(_one_as_list)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_float_as_int)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_float_as_int)]
CountOrAll = Annotated[int | Literal["all"], BeforeValidator(_count_or_all)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Duration = Annotated[str, BeforeValidator(_as_slurm_time)]
Variables = dict[str, Annotated[str, BeforeValidator(_digits_as_text)]]

NativeScalar = bool | int | float | str
NativeValue = NativeScalar | list[NativeScalar]


class Section(BaseModel):
    """A frozen, strictly typed group of keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    def with_values(self, values: Mapping[str, object]) -> Self:
        """Return a copy with these values at their dotted keys. They are not validated."""
        update: dict[str, Any] = {}
        inside: dict[str, dict[str, object]] = {}
        for key, value in values.items():
            name, _, rest = key.partition(".")
            if rest:
                inside.setdefault(name, {})[rest] = value
            else:
                update[name] = value
                inside.pop(name, None)
        for name, inner in inside.items():
            update[name] = update.get(name, getattr(self, name)).with_values(inner)
        return self.model_copy(update=update) if update else self
