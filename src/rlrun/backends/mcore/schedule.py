"""The learning rate's schedule. Its checks are in OptimizerParamScheduler.__init__, after the model is built."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun.backends.mcore.given import Given
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning

_DECAY = "lr-decay-iters"


def check_warmup(run: Run, steps: int) -> Iterator[Finding]:
    if run.optim.warmup_steps >= steps > 0:
        message = (
            f"optim.warmup_steps={run.optim.warmup_steps} must be less than the run's {steps} steps, or Megatron "
            f"fails at start-up. Try optim.warmup_steps={steps // 10}."
        )
        yield error("warmup-too-long", message, "optim.warmup_steps", "run.steps")


def check_schedule(given: Given) -> Iterator[Finding]:
    optim = given.run.optim
    for name in ("min-lr", "lr-warmup-init"):
        if not 0 <= (given.number(name) or 0) <= optim.lr:
            message = f"{given.shown(name)} must lie between 0 and optim.lr={optim.lr:g}. Use {given.undoing(name)}."
            yield error("conflict", message, given.key(name), "optim.lr")
    if (decay := given.number(_DECAY)) is None or not given.is_native(_DECAY):
        return
    updates = given.run.algorithm.updates_per_step
    warmup, length = optim.warmup_steps * updates, (given.run.run.steps or 0) * updates
    counts, fix = f"{given.shown(_DECAY)} counts the warm-up's updates too", given.undoing(_DECAY)
    if decay <= warmup:
        message = f"{counts}, so it must be more than {warmup}, or Megatron fails at start-up. Use {fix}."
        yield error("warmup-too-long", message, given.key(_DECAY), "optim.warmup_steps")
    elif decay < length and optim.schedule != "constant":
        message = (
            f"{counts}, so the rate is flat, at {given.number('min-lr') or 0:g}, for the last {length - decay:g} of "
            f"{length} updates. Use {fix}."
        )
        yield warning("schedule-ends-early", message, given.key(_DECAY), "run.steps")
