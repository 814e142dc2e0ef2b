"""The value types that every section of the config is built from."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError

from rlrun.runtime.duration import as_slurm_time, seconds_in


def _digits_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _whole_float_as_int(value: object) -> object:
    return int(value) if type(value) is float and value.is_integer() else value


def _one_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_slurm_time(value: object) -> str:
    seconds = seconds_in(str(value)) if type(value) in (str, int) and len(str(value)) < 40 else None
    if not seconds:
        raise PydanticCustomError("duration", "a time above 0, such as 4:00:00, 1-00:00:00, 4h or 90 (minutes)")
    return as_slurm_time(seconds)


Text = Annotated[str, Field(min_length=1), BeforeValidator(_digits_as_text)]
Texts = Annotated[list[Text], BeforeValidator(_one_as_list)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_float_as_int)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_float_as_int)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Duration = Annotated[str, BeforeValidator(_as_slurm_time)]
Variables = dict[str, Annotated[str, BeforeValidator(_digits_as_text)]]

NativeScalar = bool | int | float | str
NativeValue = NativeScalar | list[NativeScalar]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


def is_placeholder(value: object) -> bool:
    """Tell whether a value is built from a `site.*` key that nothing has filled in. That has a finding of its own."""
    return isinstance(value, str) and "<site." in value
