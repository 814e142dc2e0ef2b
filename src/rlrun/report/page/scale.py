"""Where a value lies in a range, for the tables' bars and the heat maps' shades."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rlrun.report.stats import Estimate


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def around(cls, estimates: Sequence[Estimate], *, centred: bool = False) -> Scale:
        """Wide enough for every interval; if centred, with 0 in the middle."""
        ends = [one.mean + side * (one.margin or 0) for one in estimates for side in (-1, 1)] or [0]
        reach = max(map(abs, ends))
        return cls(-reach, reach) if centred else cls(min(ends), max(ends))

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1) if self.high > self.low else 50
