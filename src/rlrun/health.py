"""What a run's metrics show to be wrong with it now. Trouble that it has recovered from gets no remark."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from rlrun.config.schema import Run
from rlrun.findings import Finding, warning
from rlrun.runtime import sample_log
from rlrun.runtime.metrics import Row
from rlrun.runtime.sample_log import EVAL, TRAIN
from rlrun.runtime.sample_metrics import PASSING_SCORE

WINDOW = 5
"""Steps over which a sign must hold. One step can show anything by chance."""
_MUST_BE_FINITE = ("loss", "grad_norm", "kl", "entropy", "logprob_gap")
_METRICS = (
    *("reward", "pass@1", "flat_groups", "grad_norm", "logprob_gap", "truncated", "truncated_pass"),
    *("eval_reward", "eval_stderr", "eval_pass@1", "eval_truncated"),
)
_NEARLY_ALL, _SOLVED = 0.95, 0.9 * PASSING_SCORE
_LARGE_GAP = 0.1
"""Rounding to bf16 gives 0.005 to 0.03."""
_COLLAPSE_ERRORS, _HELD_OUT_ERRORS = 6, 3
"""Standard errors. The best of many steps is partly luck, so a fall from it must be wide."""

Curve = list[tuple[int, float]]


def remarks(run: Run, rows: Sequence[Row], run_dir: Path, reference: str) -> list[Finding]:
    """Return a warning for each sign of trouble. `reference` names the run in a command."""
    health = _Health(run, rows, run_dir, reference)
    checks = health.diverged, health.no_gradient, health.truncated, health.sampler_differs, health.held_out_lost
    return [finding for check in checks for finding in check()]


class _Health:
    """A run's curves, and the checks on them."""

    def __init__(self, run: Run, rows: Sequence[Row], run_dir: Path, reference: str) -> None:
        self._run, self._run_dir, self._reference = run, run_dir, reference
        self._recorded = {int(row["step"]): row for row in rows}
        self._rows = {
            step: {name: row[name] for name in _METRICS if _is_finite(row.get(name))}
            for step, row in self._recorded.items()
        }

    def diverged(self) -> Iterator[Finding]:
        advice = f"Try a lower optim.lr than {self._run.optim.lr:g}, from an earlier checkpoint or from the start."
        for metric in _MUST_BE_FINITE:
            recorded = [(step, row[metric]) for step, row in self._recorded.items() if type(row.get(metric)) is float]
            if broken := _ending(recorded, lambda value: not _is_finite(value)):
                step, value = broken[0]
                message = f"The run has diverged: {metric} is {value} from step {step} on.{self._see(step)} {advice}"
                yield warning("diverged", message, "optim.lr")
                return
        curve = self._curve("reward")
        rewards = [value for _, value in curve]
        if len(rewards) < 2 * WINDOW:
            return
        # Half the mean square of the changes from step to step is one step's variance. The largest may be the fall.
        variance = fmean(sorted((after - before) ** 2 for before, after in pairwise(rewards))[:-1]) / 2
        now, falls = fmean(rewards[-WINDOW:]), []
        for end in range(1, len(rewards) - WINDOW + 1):
            window = rewards[max(end - WINDOW, 0) : end]
            then, error = sum(window) / len(window), math.sqrt(variance * (1 / len(window) + 1 / WINDOW))
            if then - now > max(_COLLAPSE_ERRORS * error, abs(then) / 2, 0.1 * PASSING_SCORE):
                falls.append((then, curve[end - 1][0]))
        if falls:
            (best, at_best), (last, _) = max(falls), curve[-1]
            message = (
                f"The reward has collapsed, from {best:.3g} up to step {at_best} to {now:.3g} in the {WINDOW} steps up "
                f"to {last}.{self._see(last)} {advice}"
            )
            yield warning("diverged", message, "optim.lr")

    def no_gradient(self) -> Iterator[Finding]:
        steps, sign = max(self._signs_of_no_gradient(), key=lambda found: len(found[0]))
        if len(steps) < WINDOW:
            return
        (first, _), (last, _) = steps[0], steps[-1]
        before = [value for step, value in self._curve("reward") if step < first]
        since = [value for step, value in self._curve("reward") if step >= first]
        if before and since and _is_solved(before, fmean(since)):
            return
        advice = f"Try a lower optim.lr than {self._run.optim.lr:g}, or more sampling: temperature, group size."
        if first == min(step for step in self._rows if step):
            advice = "Check with `rlrun try` that the reward tells answers apart, and that the task suits the model."
        reward = f", and the mean reward was {fmean(since):.3g}" if since else ""
        message = f"Steps {first} to {last} had next to no gradient from the reward: {sign}{reward}."
        yield warning("no-gradient", f"{message}{self._see(last)} {advice}", "env.reward")

    def _signs_of_no_gradient(self) -> Iterator[tuple[Curve, str]]:
        """Yield each sign that applies to the algorithm, after the last steps that show it."""
        algorithm, flat, rewards = self._run.algorithm, self._curve("flat_groups"), self._curve("reward")
        if flat and algorithm.compares_within_groups:
            # Dynamic sampling finds the few groups that are not flat.
            steps = _ending(flat, lambda share: share == 1) if algorithm.dynamic_sampling else _mostly_flat(flat)
            yield steps, f"in {fmean(share for _, share in steps or flat):.0%} of groups, all samples had one score"
        elif rewards:  # A critic or the batch's mean learns from flat groups, unless all are alike.
            shares = [(step, self._rows[step].get("flat_groups", 1) * (one == rewards[-1][1])) for step, one in rewards]
            if flat or algorithm.group_size == 1:
                yield _ending(shares, lambda share: share == 1), "the reward never changed"
        yield _ending(self._curve("grad_norm"), lambda norm: norm == 0), "grad_norm was 0"

    def truncated(self) -> Iterator[Finding]:
        advice = f"Try a higher rollout.max_response_tokens than {self._run.rollout.max_response_tokens}."
        if self._run.rollout.max_response_tokens is None:
            advice = "Try a higher rollout.max_total_tokens."
        elif self._run.env.agents:
            advice = f"{advice[:-1]}, or rollout.max_total_tokens than {self._run.rollout.episode_tokens}."
        if self._run.evaluates_only:
            row = self._rows.get(0, {})
            if (share := row.get("eval_truncated", 0)) > 0.5 and row.get("eval_pass@1", 0) <= 1 - share:
                message = f"At step 0, {share:.0%} of held-out samples were cut off.{self._see(0, EVAL)} {advice}"
                yield warning("mostly-truncated", message, "rollout.max_response_tokens")
            return
        curve = self._curve("truncated")
        recent = [self._rows[step] for step, _ in curve[-WINDOW:]]
        if len(recent) < WINDOW or (share := fmean(row["truncated"] for row in recent)) <= 0.5:
            return
        figures = f"{share:.0%} of samples were cut off"
        if all("pass@1" in row for row in recent):
            # A limit may rightly end a short answer, so it must be seen to cost something.
            cut = fmean(row["truncated"] * row.get("truncated_pass", 0) for row in recent)
            others = (fmean(row["pass@1"] for row in recent) - cut) / (1 - share) if share < _NEARLY_ALL else 0
            has_grown = fmean(value for _, value in curve[:WINDOW]) < 0.25
            rewards = [value for _, value in self._curve("reward")] or [0]
            has_learnt = fmean(rewards[-WINDOW:]) > max(fmean(rewards[:WINDOW]), PASSING_SCORE / 2)
            if (cut or has_learnt) and others <= 2 * cut / share and not has_grown:
                return
            figures += f", and {cut / share:.0%} of those passed"
        (first, _), (last, _) = curve[-WINDOW], curve[-1]
        message = f"In steps {first} to {last}, {figures}.{self._see(last)} {advice}"
        yield warning("mostly-truncated", message, "rollout.max_response_tokens")

    def sampler_differs(self) -> Iterator[Finding]:
        steps = _ending(self._curve("logprob_gap"), lambda gap: gap > _LARGE_GAP)
        if len(steps) < 2 or self._run.rollout.top_p < 1:  # An engine may report probabilities within its nucleus.
            return
        (first, _), (last, gap) = steps[0], steps[-1]
        advice = "Check that the engine is given the trained weights, and has their precision."
        if self._run.rollout.asynchronous or self._run.rollout.partial:
            advice = "Samples that lag behind the weights do that: try a lower optim.lr, or sample in step."
        message = (
            f"The samples are not those of the model that is trained: logprob_gap has been over {_LARGE_GAP} since "
            f"step {first}, and is {gap:.3g} at step {last}.{self._see(last)} {advice}"
        )
        yield warning("sampler-differs", message)

    def held_out_lost(self) -> Iterator[Finding]:
        curve = self._curve("eval_reward")
        if len(curve) < 2:
            return
        (at_best, best), (last, now) = max(curve, key=lambda point: point[::-1]), curve[-1]
        errors = [self._rows[step].get("eval_stderr") for step in (at_best, last)]
        if None not in errors:
            is_clear = best - now > _HELD_OUT_ERRORS * math.sqrt(2) * max(filter(None, errors), default=0)
        else:  # The noise is not known, so the fall must be large, and seen twice.
            is_clear = all(best - value > max(abs(best) / 2, 0.1 * PASSING_SCORE) for _, value in curve[-2:])
        if is_clear and best - now > 0.2 * abs(best):
            advice = "Try a lower optim.lr, or an algorithm.kl_beta."
            if at_best:
                advice = f"The best checkpoint that it kept is RUN@best. {advice}"
            message = f"The held-out score fell from {best:.3g} at step {at_best} to {now:.3g} at step {last}."
            yield warning("held-out-lost", f"{message}{self._see(last, EVAL)} {advice}", "optim.lr")

    def _curve(self, metric: str) -> Curve:
        return [(step, row[metric]) for step, row in self._rows.items() if metric in row]

    def _see(self, step: int, split: str = TRAIN) -> str:
        """Point to the samples of a step, or else of the one before."""
        for shown in (step, step - 1):
            if sample_log.path_of(self._run_dir, split, shown).exists():
                return f" See `rlrun samples {self._reference}{' --eval' * (split == EVAL)} --step {shown}`."
        return ""


def _is_solved(before: Sequence[float], now: float) -> bool:
    """Tell whether a reward has reached a passing score, or 0 where it is a penalty."""
    return now >= max(_SOLVED, 0.9 * max(before)) or (max(before) <= 0 and now > 0.1 * min(before))


def _is_finite(value: object) -> bool:
    """A huge value counts as infinite, so that no sum overflows."""
    return isinstance(value, int | float) and abs(value) < 1e100


def _ending(curve: Curve, holds: Callable[[float], bool]) -> Curve:
    """Return the points at the curve's end for which a condition holds."""
    start = len(curve)
    while start and holds(curve[start - 1][1]):
        start -= 1
    return curve[start:]


def _mostly_flat(curve: Curve) -> Curve:
    """Return the last steps in which nearly all groups were flat. A lone lucky sample does not end them."""
    start, total = len(curve), 0.0
    for index in reversed(range(len(curve))):
        total += curve[index][1]
        if total < _NEARLY_ALL * max(len(curve) - index, WINDOW) - max(WINDOW - (len(curve) - index), 0):
            break
        if curve[index][1] >= _NEARLY_ALL:
            start = index
    return curve[start:]
