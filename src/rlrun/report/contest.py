"""Whether the first of some ranked settings leads each of the others by more than the seeds' noise.

Some setting always comes first. It wins only if a two-sided test puts it ahead of every other. That pays for having
picked it from many: the more equal settings there are, the closer the runner-up comes by luck.

Three seeds measure one setting's noise badly, so it is pooled, but only where that is safe. It comes from the settings
that score about as the runner-up does, as those far behind are often quieter or wilder, and only if there are several:
their number is what leaves room for a pool that is too quiet. `benchmarks/verdicts.py` measures the outcome.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

from rlrun.report.stats import RISK, Estimate, critical_t, difference, estimate, variance

Scores = Mapping[int, float]
"""By seed."""

_RISK, _SECOND_RISK = 0.04, 0.03
"""What a test leaves of `RISK` is for uneven noise. A pair's own test has less where the pool's is a chance too."""
_NEAR = 1.8
"""A setting is near the runner-up within this many standard deviations."""
_FEWEST_POOLED = 7
_NOISIER = 3.0
"""A pair with over this many times the pool's variance is judged by its own."""
_WILDER = 5.0
"""So is a first setting with over this many times the others'."""
_FEWEST_PAIRS = 6
"""With fewer, pairing by seed costs more degrees of freedom than it is likely to gain."""
_POWER = 0.8
MOST_SEEDS = 50


class Noise(NamedTuple):
    """The variance of one run's score, and each seed's luck, which all the settings share and which is left out."""

    variance: float
    freedom: int
    luck: Scores

    @classmethod
    def within(cls, settings: Sequence[Scores]) -> Noise:
        spreads = [(variance(list(own.values())), len(own) - 1) for own in settings if len(own) > 1]
        freedom = sum(degrees for _, degrees in spreads)
        return cls(sum(spread * degrees for spread, degrees in spreads) / max(freedom, 1), freedom, {})

    @classmethod
    def beyond_luck(cls, settings: Sequence[Scores]) -> Noise:
        """Take the seeds' luck out, if all the settings have the same seeds."""
        seeds = settings[0].keys()
        if len(settings) < 2 or len(seeds) < 2 or any(own.keys() != seeds for own in settings):
            return cls.within(settings)
        centre = fmean(map(_mean, settings))
        luck = {seed: fmean([own[seed] for own in settings]) - centre for seed in seeds}
        rest = cls.within([{seed: own[seed] - luck[seed] for seed in seeds} for own in settings])
        freedom = rest.freedom - (len(seeds) - 1)
        return cls(rest.variance * rest.freedom / freedom, freedom, luck) if rest.variance else cls.within(settings)

    def of(self, own: Scores) -> float:
        """Return one setting's own variance."""
        return variance([score - self.luck.get(seed, 0) for seed, score in own.items()])


class Contest:
    """One setting's leads over the others, where higher scores are better."""

    def __init__(self, best: Scores, others: Sequence[Scores]) -> None:
        self._best, self._all = best, Noise.within([best, *others])
        lowest = max(map(_mean, others)) - _NEAR * math.sqrt(self._all.variance)
        near = [best, *(own for own in others if _mean(own) >= lowest)]
        pool = Noise.beyond_luck(near)
        is_wild = pool.of(self._best) > _WILDER * fmean([pool.of(own) for own in near[1:]])
        self._pool = pool if len(near) >= _FEWEST_POOLED and not is_wild else None
        self._own_risk = _SECOND_RISK if 1 + len(others) >= _FEWEST_POOLED else _RISK

    def lead(self, other: Scores) -> Estimate:
        """Estimate how far the first is ahead of another. The margin is None if nothing measures the noise."""
        best, pool = self._best, self._pool
        gap = _mean(best) - _mean(other)
        if min(len(best), len(other)) < 2:
            return Estimate(gap, None)
        if pool and pool.variance and pool.luck.keys() in (other.keys(), set()):
            own = pool.of(best) / len(best) + pool.of(other) / len(other)
            pooled = pool.variance * (1 / len(best) + 1 / len(other))
            if own <= _NOISIER * pooled:
                risk = _RISK if len(best) <= 3 else _RISK / 2  # More seeds have power to spare.
                return Estimate(gap, critical_t(pool.freedom, risk) * math.sqrt(max(own, pooled)))
        return Estimate(gap, self._own_margin(other) or self._borrowed_margin(other))

    def seeds_to_show(self, other: Scores) -> int | None:
        """Count the seeds of each that would probably show the lead, were it real. None is too many."""
        noise, gap = self._pool or Noise.within([self._best, other]), _mean(self._best) - _mean(other)
        spread = max(noise.of(self._best) + noise.of(other), 2 * noise.variance) or 2 * self._all.variance
        for seeds in range(max(min(len(self._best), len(other)) + 1, 3), MOST_SEEDS + 1):
            if gap > _errors_to_show(seeds, self._own_risk) * math.sqrt(spread / seeds):
                return seeds
        return None

    def _own_margin(self, other: Scores) -> float | None:
        best = self._best
        is_paired = best.keys() == other.keys() and len(best) >= _FEWEST_PAIRS
        paired = estimate([best[seed] - other[seed] for seed in best], self._own_risk).margin if is_paired else None
        return paired or difference(list(best.values()), list(other.values()), self._own_risk).margin

    def _borrowed_margin(self, other: Scores) -> float | None:
        """Seeds can tie by luck on a small held-out set. The noise is then that of all the settings."""
        error = math.sqrt(self._all.variance * (1 / len(self._best) + 1 / len(other)))
        return critical_t(self._all.freedom, RISK) * error if error else None


def _errors_to_show(seeds: int, risk: float) -> float:
    """Return how many standard errors a true lead must be, for so many seeds to show it with `_POWER`."""
    return critical_t(seeds - 1 if seeds >= _FEWEST_PAIRS else 2 * seeds - 3, risk) + NormalDist().inv_cdf(_POWER)


def _mean(scores: Scores) -> float:
    return fmean(list(scores.values()))
