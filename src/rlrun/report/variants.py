"""Runs that differ only in their seed are one setting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlrun.report.measure import Measure
from rlrun.report.results import Results, hashable
from rlrun.report.run import LoadedRun
from rlrun.report.stats import Estimate, estimate, mean


@dataclass(frozen=True, eq=False)
class Variant:
    values: Mapping[str, Any]
    """What varied."""
    runs: Sequence[LoadedRun]
    """One for each seed."""
    scores: Mapping[int, float]
    """By seed, for the runs that have one."""

    @cached_property
    def score(self) -> Estimate | None:
        return estimate(list(self.scores.values())) if self.scores else None

    @property
    def lost_seeds(self) -> int:
        """Those that failed, or ended with no score. The others are the lucky ones."""
        states = ((run.state.state, run.seed in self.scores) for run in self.runs)
        return sum(state == "failed" or (state == "done" and not is_scored) for state, is_scored in states)

    def at(self, keys: Iterable[str]) -> tuple[Hashable, ...]:
        return tuple(hashable(self.values[key]) for key in keys)


def seeds_by_setting(results: Results) -> list[tuple[Mapping[str, Any], list[LoadedRun]]]:
    """A copied folder, or one that --fresh set aside, is no further seed: it is left out."""
    values, seeds = {}, defaultdict[Hashable, dict[int, LoadedRun]](dict)
    for index, run in enumerate(results.runs):
        own = results.values_of(index)
        point = tuple(map(hashable, own.values()))
        values[point] = own
        twin = seeds[point].get(run.seed, run)
        seeds[point][run.seed] = max(twin, run, key=lambda one: (not one.is_set_aside, one.step))
    return [(values[point], [run for _, run in sorted(seeds[point].items())]) for point in sorted(values, key=in_order)]


def rank(groups: Iterable[tuple[Mapping[str, Any], Sequence[LoadedRun]]], measure: Measure) -> list[Variant]:
    """Best first, and those without a score last."""
    settings = [
        Variant(values, runs, {run.seed: score for run in runs if (score := measure.score(run)) is not None})
        for values, runs in groups
    ]
    sign = 1 if measure.minimize else -1
    return sorted(settings, key=lambda setting: sign * setting.score.mean if setting.score else float("inf"))


def overall(settings: Sequence[Variant]) -> Estimate:
    """The mean of several settings. Runs that share a seed share their luck, so each seed counts once."""
    means, luck = [], defaultdict(list)
    for setting in settings:
        means.append(mean(list(setting.scores.values())))
        # Measured from the setting's own mean, so that a lost run shifts no weight to other settings.
        for seed, score in setting.scores.items():
            luck[seed].append(score - means[-1])
    margin = estimate([mean(by_seed) for by_seed in luck.values()]).margin
    return Estimate(mean(means), margin if all(len(setting.scores) > 1 for setting in settings) else None)


def in_order(values: Iterable[Hashable]) -> list[tuple[int, float, str]]:
    """A sort key for values of mixed kinds: null, then numbers, then text."""
    return [
        (1, value, "") if isinstance(value, int | float) else (0 if value is None else 2, 0, str(value))
        for value in values
    ]
