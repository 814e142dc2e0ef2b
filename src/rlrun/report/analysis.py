"""From loaded runs to a ranking, a verdict and each axis's effect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rlrun.findings import RlrunError, error
from rlrun.report.caveats import Caveat, find_caveats
from rlrun.report.effects import Axis, Effect, find_axes, find_effects
from rlrun.report.measure import Measure, Step, choose_measure
from rlrun.report.results import Results
from rlrun.report.run import LoadedRun, task_difference
from rlrun.report.variants import Variant, Verdict, judge, rank, seeds_by_variant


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


def analyse(
    results: Results, *, metric: str | None = None, step: Step | None = None, window: int = 1, minimize: bool = False
) -> Report:
    if not results.runs:
        message = "There is no run to report on. Start one with `train`, or give the folder that holds them."
        raise RlrunError(error("no-runs", message), *results.findings)
    groups = seeds_by_variant(results)
    measure = choose_measure([run for _, runs in groups for run in runs], metric, step, window, minimize=minimize)
    variants = rank(groups, measure)
    axes = find_axes(variants)
    caveats = find_caveats(results, variants, measure)
    effects = [effect for effect in find_effects(variants, axes) if _keeps_the_task(effect.axis, variants, measure)]
    return Report(results, measure, variants, judge(variants, measure.metric), axes, effects, caveats)


def _keeps_the_task(axis: Axis, variants: Sequence[Variant], measure: Measure) -> bool:
    """Check that the runs which differ in this axis alone were scored alike."""
    lines = defaultdict[Hashable, list[LoadedRun]](list)
    for variant in variants:
        lines[variant.at(key for key in variant.values if key not in axis.keys)] += variant.runs
    return not any(task_difference(runs, measure.metric) for runs in lines.values())
