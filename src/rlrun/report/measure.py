"""What runs are ranked by: a metric, read at one step or at one cost."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.plan.costs import in_figures
from rlrun.report.results import Cost, LoadedRun
from rlrun.runtime.metrics import value_at

Step = int | Literal["end"]
UNITS: dict[Cost, str] = {"samples": "samples", "gpu_hours": "GPU-hours"}


@dataclass(frozen=True)
class Measure:
    """The metric that runs are ranked by, and where it is read."""

    metric: str
    step: Step | None
    """`end` takes each finished run at its own last step. None goes with `by`."""
    window: int = 1
    """The score is the mean over this many steps, up to that one."""
    minimize: bool = False
    by: Cost | None = None
    cost: float | None = None
    """What each run has spent where it is read."""

    def step_of(self, run: LoadedRun) -> float | None:
        """Return the step at which the run is scored, or None if it has no score. A cost may fall between two."""
        curve = run.curves.get(self.metric, {})
        if self.step == "end" or run.config.evaluates_only:
            return max(curve) if curve and run.state.state == "done" else None
        if self.by and self.cost:
            step = _step_at(run.costs[self.by], self.cost)
            return step if step is not None and curve and min(curve) <= step <= max(curve) else None
        return self.step if self.step in curve else None

    def score(self, run: LoadedRun) -> float | None:
        last, curve = self.step_of(run), run.curves.get(self.metric, {})
        if last is None:
            return None
        recent = [value for step, value in curve.items() if last - self.window < step <= last]
        return fmean(recent) if self.window > 1 and recent else value_at(curve, last)

    def __str__(self) -> str:
        if self.by and self.cost:
            where = f"at {in_figures(self.cost)} {UNITS[self.by]} a run"
            where += "" if self.window == 1 else f", over the last {self.window} steps"
        elif not isinstance(self.step, int):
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


def at_equal_cost(measure: Measure, runs: Sequence[LoadedRun], by: Cost, cost: float | None = None) -> Measure:
    """Read the runs at one cost: by default, the most that every finished run has spent."""
    trained = _going_the_distance(runs, measure.metric)
    finished = [run for run in trained if not run.state.is_live] or trained
    reached = [run.costs[by][: max(run.curves[measure.metric]) + 1][-1] for run in finished]
    if reached and not min(reached):
        message = "Some of these runs used no GPU, or their time was not recorded. Try --by samples."
        raise RlrunError(error("usage", message))
    if cost is not None and not 0 < cost <= max(reached, default=0):
        most = in_figures(max(reached, default=0))
        message = f"--at is {cost:g}, but must be above 0, and no run was scored beyond {most} {UNITS[by]}."
        raise RlrunError(error("usage", message))
    return replace(measure, step=None, by=by, cost=cost or min(reached)) if reached else measure


def _step_at(costs: Sequence[float], cost: float) -> float | None:
    step = bisect_left(costs, cost)
    if step == len(costs):
        return step - 1 if costs and math.isclose(costs[-1], cost) else None
    return step if costs[step] == cost else step - (costs[step] - cost) / (costs[step] - costs[step - 1])


def _going_the_distance(runs: Sequence[LoadedRun], metric: str) -> list[LoadedRun]:
    """Return the runs that have logged the metric after step 0, and were not cut short."""
    runs = [run for run in runs if any(run.curves.get(metric, ()))]
    return [run for run in runs if not run.was_cut_short] or runs


def _usual_metric(runs: Sequence[LoadedRun], known: Sequence[str]) -> str:
    """Choose the held-out reward, unless most runs have only the training reward."""
    held_out, trained = (sum(any(run.curves.get(name, ())) for run in runs) for name in ("eval_reward", "reward"))
    preferred = ["reward"] if 2 * held_out < trained else ["eval_reward", "reward"]
    return next((name for name in [*preferred, *known] if name in known), "eval_reward")


def _common_step(runs: Sequence[LoadedRun], metric: str) -> int:
    """Find the latest step that most runs logged and no finished run ended before, ignoring runs cut short."""
    runs = _going_the_distance(runs, metric)
    logged = Counter(step for run in runs for step in run.curves[metric])
    shortest = min((run.step for run in runs if run.state.state == "done"), default=float("inf"))
    trained = [step for step in logged if step]
    steps = [step for step in trained if step <= shortest] or trained
    return max(steps, key=lambda step: (min(logged[step], len(runs) // 2 + 1), step), default=0)
