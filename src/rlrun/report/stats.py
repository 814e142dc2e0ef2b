"""Means over seeds and their differences, with Student t intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

RISK = 0.05
"""How often an interval may miss the truth."""
Bounds = tuple[float, float]
UNBOUNDED = -math.inf, math.inf


@dataclass(frozen=True)
class Estimate:
    """A mean and its confidence interval."""

    mean: float
    margin: float | None
    """Half of the interval's width; None where the noise cannot be measured."""
    bounds: Bounds = UNBOUNDED
    """The metric's range, at which the interval ends."""

    @property
    def low(self) -> float | None:
        return None if self.margin is None else max(self.mean - self.margin, self.bounds[0])

    @property
    def high(self) -> float | None:
        return None if self.margin is None else min(self.mean + self.margin, self.bounds[1])

    @property
    def excludes_zero(self) -> bool:
        return bool(self.margin and abs(self.mean) > self.margin)

    def within(self, bounds: Bounds) -> Estimate:
        return replace(self, bounds=bounds)

    def to_json(self) -> dict[str, float | None]:
        return {"mean": self.mean, "low": self.low, "high": self.high}


def estimate(values: Sequence[float], risk: float = RISK) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0], None)
    return Estimate(fmean(values), critical_t(len(values) - 1, risk) * math.sqrt(variance(values) / len(values)))


def difference(first: Sequence[float], second: Sequence[float], risk: float = RISK) -> Estimate:
    """Estimate the first mean less the second, by Welch's method: a bad variant is often a noisier one too."""
    gap = fmean(first) - fmean(second)
    if min(len(first), len(second)) < 2:
        return Estimate(gap, None)
    errors = [(variance(values) / len(values), len(values) - 1) for values in (first, second)]
    total = sum(error for error, _ in errors)
    if not total:
        return Estimate(gap, None)
    freedom = 1 / sum((error / total) ** 2 / degrees for error, degrees in errors)
    # Rounding down errs towards a wider interval.
    return Estimate(gap, critical_t(math.floor(freedom + 1e-9), risk) * math.sqrt(total))


def variance(values: Sequence[float]) -> float:
    """Compute the sample variance. It is exactly 0 for values that differ only by rounding, which is not noise."""
    if math.isclose(min(values), max(values)):
        return 0.0
    centre = fmean(values)
    return math.fsum((value - centre) ** 2 for value in values) / (len(values) - 1)


@cache
def critical_t(freedom: int, risk: float) -> float:
    """Compute Student's two-sided critical value for this risk. SciPy has it, but would double the install."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _coverage(angle, freedom) < 1 - risk else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _coverage(angle: float, freedom: int) -> float:
    """Compute P(|T| < sqrt(freedom) tan(angle)): for whole degrees of freedom, a finite series in the cosine."""
    is_odd, cosine = freedom % 2, math.cos(angle)
    series, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if is_odd else series
