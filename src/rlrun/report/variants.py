"""Grouping runs by all but their seed, and ranking the groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from rlrun.report.measure import Measure
from rlrun.report.results import Cost, LoadedRun, Results, hashable
from rlrun.report.stats import UNBOUNDED, Bounds, Estimate, estimate
from rlrun.store.layout import is_set_aside

Group = tuple[Mapping[str, Any], Sequence[LoadedRun]]


@dataclass(frozen=True, eq=False)
class Variant:
    """The runs that differ only in their seed. Output and flags call this a "setting"."""

    values: Mapping[str, Any]
    """What varied."""
    runs: Sequence[LoadedRun]
    """One for each seed."""
    scores: Mapping[int, float]
    """By seed, for the runs that have one."""
    bounds: Bounds = UNBOUNDED
    earlier: Mapping[int, Mapping[int, float]] = field(default_factory=dict)
    """The scores at each step where a halving dropped settings."""
    dropped_at: int | None = None

    @cached_property
    def score(self) -> Estimate | None:
        return None if self.dropped_at else self.shown_score

    @property
    def shown_scores(self) -> Mapping[int, float]:
        return self.earlier[self.dropped_at] if self.dropped_at else self.scores

    @cached_property
    def shown_score(self) -> Estimate | None:
        """Its score, or its last one if it was dropped."""
        return estimate(list(self.shown_scores.values())).within(self.bounds) if self.shown_scores else None

    def cost(self, by: Cost, measure: Measure) -> float | None:
        """Return what a run had spent where it is scored, on average."""
        steps = ((run, self.dropped_at or measure.step_of(run)) for run in self.runs if run.seed in self.shown_scores)
        spent = [run.cost_at(by, step or 0) for run, step in steps]
        return fmean(spent) if spent else None

    @property
    def lost_seeds(self) -> int:
        """Count the seeds that failed or ended with no score. Without them the mean looks too good."""
        ended = [run for run in self.runs if run.state.state == "done" or run.state.stopped_by == "rule"]
        return sum(run.state.state == "failed" or (run in ended and run.seed not in self.scores) for run in self.runs)

    def at(self, keys: Iterable[str]) -> tuple[Hashable, ...]:
        return tuple(hashable(self.values[key]) for key in keys)


def seeds_by_variant(results: Results) -> list[Group]:
    """Group runs by their varied values. A copied folder, or one that --fresh set aside, is left out as a duplicate."""
    values, seeds = {}, defaultdict[Hashable, dict[int, LoadedRun]](dict)
    for index, run in enumerate(results.runs):
        own = results.values_of(index)
        point = tuple(map(hashable, own.values()))
        values[point] = own
        duplicate = seeds[point].get(run.seed, run)
        seeds[point][run.seed] = max(duplicate, run, key=lambda one: (not is_set_aside(one.path), one.step))
    return [(values[point], [run for _, run in sorted(seeds[point].items())]) for point in sorted(values, key=in_order)]


def rank(groups: Iterable[Group], measure: Measure, bounds: Bounds = UNBOUNDED) -> list[Variant]:
    """Score the groups, and sort them: best first, then those that a halving dropped, and then the unscored."""
    groups, variants = list(groups), []
    rounds = {run.dropped_at for _, runs in groups for run in runs if run.dropped_at}
    for values, runs in groups:
        scores = _scores(runs, measure)
        earlier = {step: _scores(runs, replace(measure, step=step, by=None)) for step in rounds}
        # One of its runs may have been resumed since.
        drops = [run.dropped_at for run in runs if run.dropped_at and run.seed not in scores]
        dropped_at = min(drops) if drops and len(scores) < 2 else None
        variants.append(Variant(values, runs, {} if dropped_at else scores, bounds, earlier, dropped_at))

    def place(variant: Variant) -> tuple[bool, int, float]:
        mean = variant.shown_score.mean * (1 if measure.minimize else -1) if variant.shown_score else float("inf")
        return not variant.scores, -(variant.dropped_at or 0), mean

    return sorted(variants, key=place)


def overall(variants: Sequence[Variant]) -> Estimate:
    """Estimate the mean of several variants. Runs that share a seed are not independent, so each seed counts once."""
    means, residuals = [], defaultdict(list)
    for variant in variants:
        means.append(fmean(list(variant.scores.values())))
        # Measured from the variant's own mean, so that a lost run shifts no weight to other variants.
        for seed, score in variant.scores.items():
            residuals[seed].append(score - means[-1])
    margin = estimate([fmean(by_seed) for by_seed in residuals.values()]).margin
    is_measured = all(len(variant.scores) > 1 for variant in variants)
    return Estimate(fmean(means), margin if is_measured else None, variants[0].bounds)


def in_order(values: Iterable[Hashable]) -> list[tuple[int, float, str]]:
    """Build a sort key for values of mixed types: null, then numbers, then text."""
    key: list[tuple[int, float, str]] = []
    for value in values:
        if isinstance(value, int | float):
            key.append((1, value, ""))
        else:
            key.append((0 if value is None else 2, 0, str(value)))
    return key


def _scores(runs: Sequence[LoadedRun], measure: Measure) -> dict[int, float]:
    return {run.seed: score for run in runs if (score := measure.score(run)) is not None}
