"""From loaded runs to a ranking, a verdict, and what changing each axis does over the whole grid."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rlrun.findings import RlrunError, error
from rlrun.report import advice
from rlrun.report.caveats import Caveat, find_caveats
from rlrun.report.contest import Noise
from rlrun.report.measure import Measure, Step, at_equal_cost, choose_measure
from rlrun.report.results import Cost, Results, determines, task_difference
from rlrun.report.stats import RISK, Estimate, critical_t, difference, estimate, variance
from rlrun.report.variants import Variant, in_order, rank, seeds_by_variant
from rlrun.report.verdict import Verdict, judge

MOST_LEVELS = 8
"""An axis with more values is a search, to be read from its plot."""
_FEWEST_DEGREES, _NOISIER = 6, 1.5
"""The grid's noise serves an effect if it is measured this well, and the effect's own is at most so much larger."""

Level = tuple[Hashable, ...]


@dataclass(frozen=True)
class Axis:
    """A dimension of the grid: its keys, and the values that they take."""

    keys: tuple[str, ...]
    """Several, where they were varied together."""
    levels: Sequence[Level]


@dataclass(frozen=True)
class Effect:
    """The change in the score between two levels of an axis."""

    axis: Axis
    level: Level
    """The change is from the axis's first level to this one."""
    change: Estimate
    pairs: int
    """Pairs of runs that differ in this alone."""
    seeds: int


def find_axes(variants: Sequence[Variant]) -> list[Axis]:
    """Group the varied keys into axes. A key that follows from another is confounded with it, and shares its axis."""
    columns = {key: [variant.at([key]) for variant in variants] for key in variants[0].values}
    finest_first = sorted(columns, key=lambda key: -len(set(columns[key])))
    together = defaultdict(list)
    for key, column in columns.items():
        together[next(other for other in finest_first if determines(columns[other], column))].append(key)
    return [
        Axis(tuple(keys), sorted({variant.at(keys) for variant in variants}, key=in_order))
        for keys in together.values()
    ]


def find_effects(variants: Sequence[Variant], axes: Sequence[Axis]) -> list[Effect]:
    if len(axes) < 2:
        return []  # The ranking says it all.
    levels = [(axis, level) for axis in axes if len(axis.levels) <= MOST_LEVELS for level in axis.levels[1:]]
    paired = ((axis, level, _pairs_by_seed(variants, axis, level)) for axis, level in levels)
    matched = [(axis, level, pairs) for axis, level, pairs in paired if pairs]
    noise = Noise.beyond_luck([variant.scores for variant in variants if variant.scores] or [{}])
    # The risk is shared out (Bonferroni), so that looking at many effects finds no more by luck than looking at one.
    return [
        Effect(axis, level, _change(pairs, noise, RISK / len(matched)), sum(map(len, pairs)), len(pairs))
        for axis, level, pairs in matched
    ]


def lines_along(variants: Sequence[Variant], axis: Axis) -> list[dict[Level, Variant]]:
    """Group the variants that differ only on this axis."""
    others = [key for key in variants[0].values if key not in axis.keys]
    lines = defaultdict[Level, dict[Level, Variant]](dict)
    for variant in variants:
        lines[variant.at(others)][variant.at(axis.keys)] = variant
    return list(lines.values())


@dataclass(frozen=True)
class Report:
    """A comparison of runs: their ranking, the verdict, the effects and the caveats."""

    results: Results
    measure: Measure
    variants: Sequence[Variant]
    """Best first."""
    verdict: Verdict
    axes: Sequence[Axis]
    effects: Sequence[Effect]
    caveats: Sequence[Caveat]
    grid: Sequence[Variant]
    """The variants as the effects see them, scored by `grid_measure`."""
    grid_measure: Measure
    seed_commands: Sequence[str]
    """They add the seeds that would probably settle the verdict."""
    checkpoint: advice.Checkpoint | None
    """The first variant's best."""


def analyse(
    results: Results,
    *,
    metric: str | None = None,
    step: Step | None = None,
    window: int = 1,
    minimize: bool = False,
    by: Cost | None = None,
    cost: float | None = None,
) -> Report:
    if not results.runs:
        message = "There is no run to report on. Start one with `train`, or give the folder that holds them."
        raise RlrunError(error("no-runs", message), *results.findings)
    groups = seeds_by_variant(results)
    runs = [run for _, own in groups for run in own]
    measure = choose_measure(runs, metric, step, window, minimize=minimize)
    measure = at_equal_cost(measure, runs, by, cost) if by else measure
    bounds = results.bounds(measure.metric)
    variants = rank(groups, measure, bounds)
    axes, verdict = find_axes(variants), judge(variants, measure.metric, minimize=minimize)
    # Only a halving's first round has the whole grid: its finalists were picked for their scores.
    first_drop = min((variant.dropped_at for variant in variants if variant.dropped_at), default=None)
    of_grid = replace(measure, step=first_drop, by=None, cost=None) if first_drop else measure
    grid = rank(groups, of_grid, bounds) if first_drop else variants
    effects = [effect for effect in find_effects(grid, axes) if _keeps_the_task(effect.axis, grid, measure)]
    caveats = find_caveats(results, variants, measure)
    is_ranked = variants[0].scores and verdict.outcome != "different_tasks"
    checkpoint = advice.best_checkpoint(variants[0]) if is_ranked else None
    commands = advice.seed_commands(variants, verdict)
    return Report(results, measure, variants, verdict, axes, effects, caveats, grid, of_grid, commands, checkpoint)


def _pairs_by_seed(variants: Sequence[Variant], axis: Axis, level: Level) -> list[list[tuple[float, float]]]:
    pairs = defaultdict(list)
    for line in lines_along(variants, axis):
        if axis.levels[0] in line and level in line:
            before, after = line[axis.levels[0]].scores, line[level].scores
            for seed in before.keys() & after.keys():
                pairs[seed].append((before[seed], after[seed]))
    return list(pairs.values())


def _change(pairs_by_seed: Sequence[Sequence[tuple[float, float]]], noise: Noise, risk: float) -> Estimate:
    """Estimate the change from one number a seed, since runs that share a seed are not independent.

    A few such numbers measure their own noise badly. So half of the risk goes to a test with the whole grid's.
    """
    before = [fmean([first for first, _ in pairs]) for pairs in pairs_by_seed]
    after = [fmean([second for _, second in pairs]) for pairs in pairs_by_seed]
    changes = [second - first for first, second in zip(before, after, strict=True)]
    has_pool = noise.freedom >= _FEWEST_DEGREES and noise.variance > 0 and len(changes) > 1
    risk /= 1 + has_pool
    # Changes that tie by luck would give an interval of no width.
    own = estimate(changes, risk) if variance(changes) else difference(after, before, risk)
    expected = fmean([2 * noise.variance / len(pairs) for pairs in pairs_by_seed])
    if not has_pool or variance(changes) > _NOISIER * expected:
        return own
    # Where runs share luck that the grid's noise misses, this test errs more often than its risk says.
    pooled = critical_t(noise.freedom, risk / 5) * math.sqrt(max(variance(changes), expected) / len(changes))
    return Estimate(own.mean, min(pooled, own.margin or math.inf))


def _keeps_the_task(axis: Axis, variants: Sequence[Variant], measure: Measure) -> bool:
    """Check that the runs which differ in this axis alone were scored alike."""
    lines = ([run for variant in line.values() for run in variant.runs] for line in lines_along(variants, axis))
    return not any(task_difference(runs, measure.metric) for runs in lines)
