"""A length of time as a config value."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from rlrun.runtime.duration import as_slurm_time
from rlrun.runtime.duration import seconds_in as seconds_in


def _normalised(value: object) -> str:
    seconds = seconds_in(str(value)) if type(value) in (str, int) and len(str(value)) < 40 else None
    if not seconds:
        raise PydanticCustomError("duration", "a time above 0, such as 4:00:00, 1-00:00:00, 4h or 90 (minutes)")
    return as_slurm_time(seconds)


Duration = Annotated[str, BeforeValidator(_normalised)]
