"""The GPU-hours that a command asks for, the site's limit on them, and the disk that its samples take."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlrun.config.schema import Run
from rlrun.config.site import Site
from rlrun.findings import Finding, Level, count, finding, needs, note
from rlrun.runtime.duration import HOUR, seconds_in
from rlrun.store.job import Job

_BYTES_A_TOKEN, _BYTES_A_LINE = 4, 250


class Cost(NamedTuple):
    """What a run asks of a cluster."""

    run: Run
    allocations: int
    """Those that are planned. A run that meets its time limit takes more."""

    @classmethod
    def of(cls, run: Run, steps: int, saved: int = 0) -> Cost:
        every = run.run.exit_every
        left = (steps + every - 1) // every - saved // every if every else 1
        return cls(run, max(1, min(left, sys.maxsize)))  # Counts have no upper bound, but floats do.

    @property
    def gpu_hours(self) -> float:
        """The GPU-hours that it asks for, or 0 if it has no time limit."""
        return self.allocations * self.run.hardware.gpus * (seconds_in(self.run.launcher.time or "") or 0) / HOUR


def in_figures(number: float) -> str:
    if 0 < number < 0.1:
        return f"{number:.2g}"
    if number >= 1_000:
        return f"{number:,.0f}"
    return f"{number:,.2f}".rstrip("0").rstrip(".")


def in_words(costs: Sequence[Cost]) -> str:
    gpus = sum(cost.run.hardware.gpus for cost in costs)
    if gpus and all(cost.run.launcher.time for cost in costs):
        hours, allocations = sum(cost.gpu_hours for cost in costs), sum(cost.allocations for cost in costs)
        return f"{in_figures(hours)} GPU-hours in {count(allocations, 'allocation')}"
    return f"{count(gpus, 'GPU-hour')} for each hour that a run takes" if gpus else "time, but no GPU-hours"


def check_gpu_hours(costs: Sequence[Cost], site: Site, budget: float | None, *, yes: bool) -> Iterator[Finding]:
    """Check the costs of the runs that are still to train against the site's limit."""
    limit = site.content.limits.gpu_hours
    if limit is None or (budget and budget <= limit):
        return
    rule = f"the limit of {in_figures(limit)} GPU-hours (limits.gpu_hours in {site.path})"
    timed = [cost for cost in costs if cost.gpu_hours]
    untimed = [cost.run for cost in costs if cost.run.hardware.gpus and not cost.run.launcher.time]
    asked = sum(cost.gpu_hours for cost in timed)
    if asked > limit:
        shapes = {f" of {count(cost.run.hardware.gpus, 'GPU')} for {cost.run.launcher.time}" for cost in timed}
        each = shapes.pop() if len(shapes) == 1 else ""
        message = f"{count(len(timed), 'run')}{each} would ask for {in_words(timed)}, over {rule}."
        if yes:
            yield note("over-gpu-hours", f"{message} --yes allows it.", "launcher.time")
        else:
            advice = "Add --yes to go ahead, or ask for fewer runs or a shorter launcher.time."
            yield needs("over-gpu-hours", f"{message} {advice}", "launcher.time")
    elif untimed:
        gpus = sum(run.hardware.gpus for run in untimed)
        message = (
            f"Without launcher.time, {count(len(untimed), 'run')} on {count(gpus, 'GPU')} in all cannot be held to "
            f"{rule}, which {in_figures((limit - asked) / gpus)} hours each would reach."
        )
        level: Level = "note" if yes else "warning"
        key = "launcher.time"
        yield finding(level, "gpu-hours-unknown", message, key, fix=[f"{key}=4h"], otherwise="however long a run needs")


def sample_log_bytes(job: Job) -> int:
    """Estimate the sample log if every response meets its limit. 0 if that, or the run's length, is not known."""
    run, env, rollout = job.run, job.facts.env, job.run.rollout
    response = rollout.episode_tokens if run.env.agents else rollout.max_response_tokens or rollout.max_total_tokens
    if not (response and (job.facts.steps or run.evaluates_only)):
        return 0
    prompt = _BYTES_A_TOKEN * (rollout.max_prompt_tokens or 0)
    prompt = max(one.scan.longest_prompt_bytes for one in env.data.train) if env else prompt
    keep, prompts = run.run.save_samples, run.algorithm.prompts_per_step
    trained = job.facts.steps * (prompts if keep == "all" else min(keep, prompts)) * run.algorithm.group_size
    steps = job.facts.steps
    evaluations = 2 + (steps - 1) // (run.run.eval_every or steps) if steps else 1
    held_out = evaluations * job.facts.eval_samples
    return min((trained + held_out) * (_BYTES_A_LINE + prompt + _BYTES_A_TOKEN * response), sys.maxsize)
