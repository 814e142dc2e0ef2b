"""Rules that hold on every backend."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from rlrun import backends, envs
from rlrun.backends.base import Backend, Facts
from rlrun.config import keys
from rlrun.config.compose import Composed
from rlrun.config.layers import Rank
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, did_you_mean, error, note, warning


def check(composed: Composed, backend: Backend, facts: Facts) -> Iterator[Finding]:
    run = composed.run
    yield from _unsupported(run, backend)
    yield from _left_behind(composed)
    yield from _env(run, facts)
    yield from _length(run)
    yield from _algorithm(run)
    yield from _token_limits(run)
    yield from _without_effect(run, facts)


def _unsupported(run: Run, backend: Backend) -> Iterator[Finding]:
    for key, values in backend.only.items():
        if (value := run.value(key)) not in values:
            others = [name for name in backends.names() if value in backends.get(name).only.get(key, (value,))]
            elsewhere = "".join(f", or backend={name}" for name in others)
            message = (
                f"{key}={spell(value)} is not supported by {backend.title}. Use {key}={spell(values[0])}{elsewhere}."
            )
            yield error("unsupported", message, key)


def _left_behind(composed: Composed) -> Iterator[Finding]:
    run = composed.run
    backend_is_swept = any(override.key == "backend" and override.is_swept for override in composed.overrides)
    for other in sorted(run.native.keys() - {run.backend.name}):
        inherited = []
        for key in (f"native.{other}.{name}" for name in run.native[other]):
            origin = composed.settings.origins.get(key)
            if origin and origin.rank == Rank.COMMAND_LINE and not backend_is_swept:
                message = (
                    f"{key} would be ignored, as the backend is {run.backend.name}. Remove it, or add backend={other}."
                )
                yield error("native-key-for-other-backend", message, key)
            else:
                inherited.append(key)
        if inherited:
            names = ", ".join(key.split(".", 2)[2] for key in inherited)
            message = (
                f"backend={run.backend.name} leaves behind {count(len(inherited), f'native {other} key')}: {names}."
            )
            yield note("left-behind", message, *inherited)


def _env(run: Run, facts: Facts) -> Iterator[Finding]:
    built_in: dict[str, Collection[str]] = {
        "env.train_data": envs.DATA_SETS,
        "env.eval_data": envs.DATA_SETS,
        "env.reward": envs.REWARDS,
    }
    for key, names in built_in.items():
        if (name := run.value(key)) not in (None, *names):
            message = f"{key} is {name}, but must be built in: {', '.join(names)}.{did_you_mean(name, names)}"
            yield error("bad-value", message, key)
    if facts.train_problems is not None and facts.train_problems < run.algorithm.prompts_per_step:
        message = (
            f"A step takes {run.algorithm.prompts_per_step} prompts, but the data has {facts.train_problems}. "
            f"Try algorithm.prompts_per_step={facts.train_problems}."
        )
        yield error("too-few-prompts", message, "algorithm.prompts_per_step", "env.train_data")


def _length(run: Run) -> Iterator[Finding]:
    if run.run.steps is None and run.run.epochs is None:
        yield error("no-length", "The run has no length. Add run.steps=100 or run.epochs=1.", "run.steps", "run.epochs")
    elif run.run.steps and run.run.epochs:
        message = f"run.steps={run.run.steps} and run.epochs={run.run.epochs} both give the length. Drop one."
        yield error("two-lengths", message, "run.steps", "run.epochs")


def _algorithm(run: Run) -> Iterator[Finding]:
    algorithm, samples = run.algorithm, run.algorithm.samples_per_step
    if samples % algorithm.minibatches:
        nearest = next(n for n in range(min(algorithm.minibatches, samples, 4096), 0, -1) if samples % n == 0)
        message = (
            f"{algorithm.prompts_per_step} prompts x {algorithm.group_size} samples = {samples} cannot be cut into "
            f"{algorithm.minibatches} equal mini-batches. Try algorithm.minibatches={nearest}."
        )
        yield error(
            "batch-not-divisible",
            message,
            "algorithm.minibatches",
            "algorithm.prompts_per_step",
            "algorithm.group_size",
        )
    if algorithm.loss_aggregation == "constant" and algorithm.loss_divisor is None:
        usual = run.rollout.max_response_tokens or run.rollout.max_total_tokens or 1024
        message = f"algorithm.loss_aggregation=constant needs its constant. Add algorithm.loss_divisor={usual}."
        yield error("missing-value", message, "algorithm.loss_divisor", "algorithm.loss_aggregation")


def _token_limits(run: Run) -> Iterator[Finding]:
    total = run.rollout.max_total_tokens
    for key in ("rollout.max_prompt_tokens", "rollout.max_response_tokens"):
        if total and (run.value(key) or 0) >= total:
            message = (
                f"{key}={run.value(key)} is never reached under rollout.max_total_tokens={total}. Raise that, "
                f"or use {key}=null."
            )
            yield warning("no-effect", message, key, "rollout.max_total_tokens")


def _without_effect(run: Run, facts: Facts) -> Iterator[Finding]:
    algorithm = run.algorithm
    if algorithm.group_size == 1:
        message = "With algorithm.group_size=1 every advantage is 0, so nothing is learnt. Try algorithm.group_size=8."
        yield warning("group-of-one", message, "algorithm.group_size")
    if algorithm.updates_per_step == 1:
        message = (
            "With one update a rollout the ratio is always 1, so the clamp eps has no effect. "
            "algorithm.minibatches=4 makes it matter."
        )
        yield note(
            "clamp-has-no-effect",
            message,
            "algorithm.clamp_eps_lower",
            "algorithm.clamp_eps_upper",
            "algorithm.minibatches",
        )
    if algorithm.loss_divisor is not None and algorithm.loss_aggregation != "constant":
        message = "algorithm.loss_divisor has no effect without algorithm.loss_aggregation=constant."
        yield warning("no-effect", message, "algorithm.loss_divisor")
    if run.model.lora.rank == 0 and run.model.lora.alpha != keys.DEFAULTS["model.lora.alpha"]:
        yield warning("no-effect", "model.lora.alpha has no effect while model.lora.rank=0.", "model.lora.alpha")
    if run.optim.warmup_steps >= facts.steps > 0:
        message = (
            f"optim.warmup_steps={run.optim.warmup_steps} outlasts the run's {facts.steps} steps, so optim.lr "
            "is never reached."
        )
        yield warning("warmup-too-long", message, "optim.warmup_steps", "run.steps")
