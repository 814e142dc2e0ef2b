"""Grouping runs by all but their seed, ranking the groups by one metric, and judging whether the first is the best.

Some variant always comes first. It is called the winner only if a two-sided test puts it ahead of every other. That
pays for having picked it from many: the more equal variants there are, the closer the runner-up comes by luck.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.report.results import LoadedRun, Results, hashable, task_difference
from rlrun.report.stats import Estimate, difference, estimate, pooled_difference
from rlrun.store.layout import is_set_aside

Step = int | Literal["end"]
Outcome = Literal[
    "winner", "within_noise", "one_seed", "no_spread", "one_setting", "no_scores", "different_tasks", "lost_seeds"
]


@dataclass(frozen=True)
class Measure:
    """The metric that runs are ranked by, and the steps at which it is read."""

    metric: str
    step: Step
    """`end` takes each finished run at its own last step."""
    window: int = 1
    """The score is the mean over this many steps, up to that one."""
    minimize: bool = False

    def step_of(self, run: LoadedRun) -> int | None:
        """Return the step at which the run is scored, or None if it has no score."""
        curve = run.curves.get(self.metric, {})
        if self.step == "end" or run.config.evaluates_only:
            return max(curve) if curve and run.state.state == "done" else None
        return self.step if self.step in curve else None

    def score(self, run: LoadedRun) -> float | None:
        last = self.step_of(run)
        if last is None:
            return None
        return fmean([value for step, value in run.curves[self.metric].items() if last - self.window < step <= last])

    def __str__(self) -> str:
        if self.step == "end":
            where = "at each run's end" if self.window == 1 else f"over each run's last {self.window} steps"
        elif self.window == 1:
            where = f"at step {self.step}"
        else:
            where = f"over steps {max(0, self.step - self.window + 1)} to {self.step}"
        return f"{self.metric} {where}"


def choose_measure(
    runs: Sequence[LoadedRun], metric: str | None, step: Step | None, window: int, *, minimize: bool
) -> Measure:
    if window < 1:
        raise RlrunError(error("usage", f"The window is {window} steps, but must be at least 1. Try --window 5."))
    known = sorted({name for run in runs for name in run.curves})
    if metric is not None and known and metric not in known:
        hint = did_you_mean(metric, known) or f" They have {', '.join(known)}."
        raise RlrunError(error("unknown-metric", f"None of these runs has logged a finite {metric!r}.{hint}"))
    metric = metric or _usual_metric(runs, known)
    logged = Counter(step for run in runs for step in run.curves.get(metric, ()))
    if isinstance(step, int) and logged and step not in logged:
        nearest = min(logged, key=lambda other: abs(other - step))
        raise RlrunError(error("unknown-step", f"No run has logged {metric} at step {step}. Try --step {nearest}."))
    return Measure(metric, _common_step(runs, metric) if step is None else step, window, minimize)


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
        seeds[point][run.seed] = max(duplicate, run, key=lambda one: (not is_set_aside(one.path), one.step))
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
        means.append(fmean(list(variant.scores.values())))
        # Measured from the variant's own mean, so that a lost run shifts no weight to other variants.
        for seed, score in variant.scores.items():
            residuals[seed].append(score - means[-1])
    margin = estimate([fmean(by_seed) for by_seed in residuals.values()]).margin
    return Estimate(fmean(means), margin if all(len(variant.scores) > 1 for variant in variants) else None)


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


def _usual_metric(runs: Sequence[LoadedRun], known: Sequence[str]) -> str:
    """Choose the held-out reward, unless most runs have only the training reward."""
    held_out, trained = (sum(any(run.curves.get(name, ())) for run in runs) for name in ("eval_reward", "reward"))
    preferred = ["reward"] if 2 * held_out < trained else ["eval_reward", "reward"]
    return next((name for name in [*preferred, *known] if name in known), "eval_reward")


def _common_step(runs: Sequence[LoadedRun], metric: str) -> int:
    """Find the latest step that most runs logged and no finished run ended before, ignoring runs cut short."""
    runs = [run for run in runs if any(run.curves.get(metric, ()))]  # Step 0 is before training.
    runs = [run for run in runs if run.state.state not in ("cancelled", "failed")] or runs
    logged = Counter(step for run in runs for step in run.curves[metric])
    shortest = min((run.step for run in runs if run.state.state == "done"), default=float("inf"))
    trained = [step for step in logged if step]
    steps = [step for step in trained if step <= shortest] or trained
    return max(steps, key=lambda step: (min(logged[step], len(runs) // 2 + 1), step), default=0)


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
