"""What runs are compared by: one metric, at one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.report.run import LoadedRun
from rlrun.report.stats import mean

Step = int | Literal["end"]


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
        return mean([value for step, value in run.curves[self.metric].items() if last - self.window < step <= last])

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
        raise RlrunError(error("unknown-metric", f"None of these runs has logged {metric!r}.{hint}"))
    metric = metric or _usual_metric(runs, known)
    logged = Counter(step for run in runs for step in run.curves.get(metric, ()))
    if isinstance(step, int) and logged and step not in logged:
        nearest = min(logged, key=lambda other: abs(other - step))
        raise RlrunError(error("unknown-step", f"No run has logged {metric} at step {step}. Try --step {nearest}."))
    return Measure(metric, _common_step(runs, metric) if step is None else step, window, minimize)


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
