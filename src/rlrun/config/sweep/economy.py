"""The settings with which a sweep spends less: a halving, and a budget."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rlrun.config.overrides import Axis
from rlrun.config.sweep.design import whole_number
from rlrun.findings import RlrunError, error

NAMES = ("halving", "min_steps", "gpu_hours")


@dataclass(frozen=True)
class Economy:
    """`sweep.halving`, `sweep.min_steps` and `sweep.gpu_hours`."""

    halving: int | None = None
    min_steps: int | None = None
    gpu_hours: float | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Axis]) -> Economy:
        """Read those that are given. A null takes back a file's."""
        given = {name: settings[name] for name in NAMES if name in settings and settings[name][0].value is not None}
        if "min_steps" in given and "halving" not in settings:
            first = given["min_steps"][0]
            message = f"{first.key} is set {first.where}, but it is the length of a halving's first round."
            raise RlrunError(error("bad-sweep", message, first.key, fix=["sweep.halving=3"]))
        return cls(
            whole_number(given["halving"], least=2) if "halving" in given else None,
            whole_number(given["min_steps"], least=1) if "min_steps" in given else None,
            _hours(given["gpu_hours"]) if "gpu_hours" in given else None,
        )


def _hours(axis: Axis) -> float:
    first = axis[0]
    if len(axis) > 1 or type(first.value) not in (int, float) or not 0 < first.value < math.inf:
        shown = ",".join(override.text.partition("=")[2] for override in axis[:4])
        message = f"{first.key} is {shown} ({first.where}), but must be one number above 0, such as 500."
        raise RlrunError(error("bad-sweep", message, first.key))
    return float(min(first.value, 10**15))
