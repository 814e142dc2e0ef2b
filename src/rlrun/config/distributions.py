"""Random samples that are the same on every machine and in every version of Python.

A draw is a hash of the seed, the key and the draw's number, so neither more samples nor another key
changes it. The arithmetic is decimal, since the last bit of `math.exp` differs between platforms.
"""

from __future__ import annotations

import decimal
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_ARITHMETIC = decimal.Context(prec=28, rounding=decimal.ROUND_HALF_EVEN)
_MAX_REPEATS = 30
"""After this many repeats in a row for each sample found, the chance that another is left is under e^-30."""


@dataclass(frozen=True)
class Choice:
    """A uniform choice among listed values."""

    values: Sequence[Any]

    def at(self, quantile: Decimal) -> Any:
        return self.values[int(quantile * len(self.values))]


@dataclass(frozen=True)
class Interval:
    """A uniform or log-uniform distribution over [low, high). Between two ints it holds only ints."""

    low: float
    high: float
    is_log: bool = False

    def at(self, quantile: Decimal) -> float:
        low, high = Decimal(repr(self.low)), Decimal(repr(self.high))
        if self.is_log:
            span = (high / low).ln()
            value = low * (quantile * span).exp()
            width = value * span
        else:
            value, width = low + quantile * (high - low), high - low
        if isinstance(self.low, int):
            return int(value.to_integral_value(decimal.ROUND_FLOOR))
        # Digits below a thousandth of the width would only make names and tables harder to read.
        last_digit = Decimal(1).scaleb(width.adjusted() - 3)
        return float(max(low, value.quantize(last_digit, decimal.ROUND_FLOOR)))


Distribution = Choice | Interval
"""The values that a random axis draws from. `at` returns the one at a quantile in [0, 1)."""


def distinct_samples(distributions: Mapping[str, Distribution], seed: int) -> Iterator[dict[str, Any]]:
    """Yield distinct samples, each with a value for every key, until there are no more."""
    seen: set[str] = set()
    repeats = 0
    for number in itertools.count():
        with decimal.localcontext(_ARITHMETIC):
            sample = {key: source.at(_uniform(seed, key, number)) for key, source in distributions.items()}
        if repr(sample) not in seen:
            seen.add(repr(sample))
            repeats = 0
            yield sample
        else:
            repeats += 1
            if repeats > _MAX_REPEATS * len(seen):
                return


def _uniform(seed: int, key: str, number: int) -> Decimal:
    digest = hashlib.sha256(f"{seed} {key} {number}".encode(errors="backslashreplace")).digest()
    return Decimal(int.from_bytes(digest[:8], "big")) / 2**64
