"""Grouping runs by all but their seed, ranking the groups, and judging whether the first is really the best.

Some variant always comes first. It is called the winner only if a two-sided test puts it ahead of every other. That
pays for having picked it from many: the more equal variants there are, the closer the runner-up comes by luck.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rlrun.report.measure import Measure
from rlrun.report.results import Results, hashable
from rlrun.report.run import LoadedRun, task_difference
from rlrun.report.stats import Estimate, difference, estimate, mean, pooled_difference

Outcome = Literal[
    "winner", "within_noise", "one_seed", "no_spread", "one_setting", "no_scores", "different_tasks", "lost_seeds"
]


@dataclass(frozen=True, eq=False)
class Variant:
    """The runs that differ only in their seed. Output and flags call this a "setting"."""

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
        """Count the seeds that failed or ended with no score. Without them the mean looks too good."""
        states = ((run.state.state, run.seed in self.scores) for run in self.runs)
        return sum(state == "failed" or (state == "done" and not is_scored) for state, is_scored in states)

    def at(self, keys: Iterable[str]) -> tuple[Hashable, ...]:
        return tuple(hashable(self.values[key]) for key in keys)


@dataclass(frozen=True)
class Verdict:
    """Whether the first variant of a ranking beats the others by more than the noise."""

    outcome: Outcome
    rival: int | None = None
    """The index of the first variant that the best does not clearly beat; for a winner, the runner-up's."""
    lead: Estimate | None = None
    """How far the best is ahead of that one."""


def seeds_by_variant(results: Results) -> list[tuple[Mapping[str, Any], list[LoadedRun]]]:
    """Group runs by their varied values. A copied folder, or one that --fresh set aside, is left out as a duplicate."""
    values, seeds = {}, defaultdict[Hashable, dict[int, LoadedRun]](dict)
    for index, run in enumerate(results.runs):
        own = results.values_of(index)
        point = tuple(map(hashable, own.values()))
        values[point] = own
        duplicate = seeds[point].get(run.seed, run)
        seeds[point][run.seed] = max(duplicate, run, key=lambda one: (not one.is_set_aside, one.step))
    return [(values[point], [run for _, run in sorted(seeds[point].items())]) for point in sorted(values, key=in_order)]


def rank(groups: Iterable[tuple[Mapping[str, Any], Sequence[LoadedRun]]], measure: Measure) -> list[Variant]:
    """Score the groups, and sort them: best first, and those without a score last."""
    variants = []
    for values, runs in groups:
        scores = {run.seed: measure.score(run) for run in runs}
        variants.append(Variant(values, runs, {seed: score for seed, score in scores.items() if score is not None}))
    sign = 1 if measure.minimize else -1
    return sorted(variants, key=lambda variant: sign * variant.score.mean if variant.score else float("inf"))


def overall(variants: Sequence[Variant]) -> Estimate:
    """Estimate the mean of several variants. Runs that share a seed are not independent, so each seed counts once."""
    means, residuals = [], defaultdict(list)
    for variant in variants:
        means.append(mean(list(variant.scores.values())))
        # Measured from the variant's own mean, so that a lost run shifts no weight to other variants.
        for seed, score in variant.scores.items():
            residuals[seed].append(score - means[-1])
    margin = estimate([mean(by_seed) for by_seed in residuals.values()]).margin
    return Estimate(mean(means), margin if all(len(variant.scores) > 1 for variant in variants) else None)


def in_order(values: Iterable[Hashable]) -> list[tuple[int, float, str]]:
    """Build a sort key for values of mixed types: null, then numbers, then text."""
    key: list[tuple[int, float, str]] = []
    for value in values:
        if isinstance(value, int | float):
            key.append((1, value, ""))
        else:
            key.append((0 if value is None else 2, 0, str(value)))
    return key


def judge(ranked: Sequence[Variant], metric: str = "eval_reward") -> Verdict:
    verdict = _by_scores(ranked)
    scored = [run for variant in ranked for run in variant.runs if run.seed in variant.scores]
    if verdict.rival is not None and task_difference(scored, metric):
        return Verdict("different_tasks")
    if verdict.outcome == "winner" and ranked[0].lost_seeds:
        return replace(verdict, outcome="lost_seeds")
    return verdict


def _by_scores(ranked: Sequence[Variant]) -> Verdict:
    scores = [list(variant.scores.values()) for variant in ranked if variant.scores]
    if len(scores) < 2:
        return Verdict("one_setting" if scores else "no_scores")
    best, *others = scores
    # Seeds can tie by luck on a small evaluation set. The noise is then taken from the other variants.
    pooled_margins: dict[int, float | None] = {}
    leads = []
    for index, other in enumerate(others, 1):
        gap = difference(best, other)
        if min(len(best), len(other)) < 2:
            return Verdict("one_seed", index, Estimate(abs(gap.mean), None))
        if gap.margin is None and len(other) not in pooled_margins:
            pooled_margins[len(other)] = pooled_difference(best, other, scores).margin
        lead = Estimate(abs(gap.mean), gap.margin or pooled_margins[len(other)])
        if not lead.excludes_zero:
            return Verdict("no_spread" if lead.margin is None else "within_noise", index, lead)
        leads.append(lead)
    return Verdict("winner", 1, leads[0])
