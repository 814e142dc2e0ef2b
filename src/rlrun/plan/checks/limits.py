"""Checks of what can end a run early: stop rules and budgets must be able to act, and find a checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from rlrun import launch
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, did_you_mean, error, note, warning
from rlrun.plan.costs import in_figures
from rlrun.plan.types import PlannedRun
from rlrun.runtime.limits import SweepLimits
from rlrun.runtime.state import read_state
from rlrun.runtime.stop_rules import Rule
from rlrun.store.job import Job

RULES, BUDGET = "run.stop_if", "sweep.gpu_hours"
_METRICS = (
    *("reward", "truncated", "truncated_pass", "flat_groups", "turns", "tool_errors", "samples"),
    *("eval_reward", "eval_stderr", "eval_truncated", "eval_turns", "eval_tool_errors"),
    *("kl", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm", "lr"),
    *("logprob_gap", "seconds", "reward_failures"),
)
_NAMED_BY_THE_USER = re.compile(r"(reward|source|eval)/.+|(eval_)?pass@[0-9]+")


def check_rules(job: Job) -> Iterator[Finding]:
    for text in job.run.run.stop_if:
        if (rule := Rule.parse(text)) is None:
            form = "METRIC < NUMBER or METRIC > NUMBER, then perhaps `for N` values in a row, and `after STEP`"
            example = """'run.stop_if=["entropy < 0.05 for 5"]'"""
            yield error("bad-value", f'{RULES} has "{text}", but a rule is {form}, as in {example}.', RULES)
        elif rule.metric not in _METRICS and not _NAMED_BY_THE_USER.fullmatch(rule.metric):
            hint = did_you_mean(rule.metric, _METRICS) or f" They are {', '.join(_METRICS)}, and reward/PART."
            yield error("unknown-metric", f'{RULES} has "{text}", but {rule.metric} is not a metric.{hint}', RULES)
        elif why := _why_never(rule, job.run, job.facts.steps):
            yield warning("no-effect", f'"{text}" in {RULES} can never stop the run: {why}.', RULES)


def check_saves(job: Job, *, has_budget: bool) -> Iterator[Finding]:
    """Warn if something can end the run before its only checkpoint."""
    run, steps = job.run, job.facts.steps
    saves, exits = (0 < (every or 0) < (steps or math.inf) for every in (run.run.save_every, run.run.exit_every))
    if saves or steps == 1 or run.evaluates_only:
        return
    is_one_long_job, is_abrupt = launch.is_on_a_cluster(job) and not exits, not job.command.saves_on_sigterm
    threats = {
        "a stop rule": is_abrupt and job.limits.rules,
        "the budget": is_abrupt and has_budget,
        "a time limit": is_abrupt and is_one_long_job,
        "a preemption": is_one_long_job,
        "a crash": is_one_long_job,
    }
    if risks := [name for name, applies in threats.items() if applies]:
        listed = " or ".join(filter(None, [", ".join(risks[:-1]), risks[-1]]))
        message = f"The run saves only at its end, so {listed} can lose all of it."
        every = max(1, steps // 10) if steps else 10
        yield warning("never-saves", message, "run.save_every", fix=[f"run.save_every={every}"])


def check_sweep(runs: Sequence[PlannedRun], sweep: SweepLimits | None, *, fresh: bool) -> Iterator[Finding]:
    budget = sweep and sweep.gpu_hours
    stopped = [run.job for run in runs if run.resume_state[:2] == ("skip", "stopped")]
    if stopped:
        first, reason = stopped[0], read_state(stopped[0].directory).reason
        raising = f" A higher {BUDGET} goes on with those that it stopped." if sweep and sweep.is_spent else ""
        message = f"Left alone: {count(len(stopped), 'stopped run')}. One is {first.id}, as {reason}."
        yield note("stays-stopped", f"{message} To train it to its end: rlrun resume {first.directory}.{raising}")
    if not (sweep and budget):
        return
    if not any(sweep.gpus.values()):
        yield warning("no-effect", f"These runs use no GPU, so {BUDGET} stops none.", BUDGET, fix=[f"{BUDGET}=null"])
    elif not fresh and sweep.is_spent and any(run.resume_state.action != "skip" for run in runs):
        message = f"{BUDGET} is {budget:g}, and the sweep's runs have already spent {in_figures(sweep.spent)}."
        yield error("budget-spent", message, BUDGET, fix=[f"{BUDGET}={2 * sweep.spent:.2g}"])


def _why_never(rule: Rule, run: Run, steps: int) -> str | None:
    is_held_out = rule.metric.startswith("eval")
    if is_held_out and not run.run.eval_every:
        return "without run.eval_every, nothing is evaluated before the end"
    if rule.metric == "kl" and not run.algorithm.uses_reference:
        return "with no KL term, the KL is not measured"
    every = (run.run.eval_every or 1) if is_held_out else 1
    if steps and (rule.after // every + rule.times) * every >= steps:
        return f"it cannot be met before the last of {count(steps, 'step')}"
    return None
