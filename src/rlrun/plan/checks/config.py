"""Checks of a composed run that hold on every backend."""

from __future__ import annotations

from collections.abc import Iterator

from rlrun import backends, envs
from rlrun.backends.base import Backend, Command, Facts
from rlrun.config import keys
from rlrun.config.compose import Composed
from rlrun.config.layers import Rank
from rlrun.config.overrides import format_value
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning
from rlrun.plan.checks import no_effect
from rlrun.plan.native_env import PORTABLE_KEYS

_TOKEN_LIMITS = ("rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_total_tokens")
_OTHER_LENGTH = {"run.steps": "run.steps=null run.epochs=1", "run.epochs": "run.epochs=null run.steps=100"}
_DEMANDED_BY = {
    "algorithm.loss_divisor": "algorithm.loss_aggregation",
    "algorithm.normalize_by_std": "algorithm.baseline",
}
"""Taking back one of these alone would break a rule of the other key's value."""


def check(run: Run, backend: Backend, facts: Facts) -> Iterator[Finding]:
    yield from _version(run, backend)
    yield from _unsupported(run, backend)
    yield from _env(run, backend, facts)
    yield from _length(run)
    yield from _algorithm(run)
    yield from _combinations(run)
    yield from _token_limits(run)
    yield from no_effect.check(run, facts)


def _version(run: Run, backend: Backend) -> Iterator[Finding]:
    versions = [version for version in backend.support if version]
    if versions and run.backend.version not in versions:
        message = (
            f"backend.version is {format_value(run.backend.version)}, but rlrun knows the keys of "
            f"{' and '.join(versions)} only."
        )
        if len(versions) == 1:
            yield warning("unverified-version", message, "backend.version")
        else:
            yield error(
                "unknown-version",
                f"{message}",
                "backend.version",
                fix=[f"backend.version={versions[0]}"],
                otherwise="another if it is nearer; `rlrun doctor` tells",
            )


def _unsupported(run: Run, backend: Backend) -> Iterator[Finding]:
    name, table = run.backend.name, backend.support_for(run.backend.version)
    if not (instead := _refused(run, name, run.backend.version)):
        return
    versions = [version for version in backend.support if not _refused(run, name, version)]
    elsewhere = "".join(f", or backend.version={version}" for version in versions)
    others = [other for other in backends.names() if other != name and not _refused(run, other)]
    elsewhere += f", or backend={' or '.join(others)}" if others else ""
    trainer = " ".join(filter(None, [backend.title, run.backend.version]))
    for key, support in table.items():
        if key in instead:
            fix = " ".join(instead[one] for one in (key, _DEMANDED_BY.get(key)) if one in instead)
            why = f" ({support.note})" if support.note and support.level == "unsupported" else ""
            partly = [
                other for other in backends.names() if other not in (name, *others) and has(other, key, run.value(key))
            ]
            also = f" It is supported by {' and '.join(partly)}, but not with the rest of this run." if partly else ""
            message = (
                f"{key}={format_value(run.value(key))} is not supported by {trainer}{why}.{also} Use {fix}{elsewhere}."
            )
            yield error("unsupported", message, key)


def _refused(run: Run, backend: str, version: str | None = None) -> dict[str, str]:
    """For each key whose value the backend does not have, the override that gives the nearest that it has."""
    fixes = {}
    for key, support in backends.get(backend).support_for(version).items():
        if (allowed := support.allowed(key)) is not None and (value := run.value(key)) not in allowed:
            nearest = min(allowed, key=lambda one: abs(one - value) if type(one) is type(value) is int else 0)
            fixes[key] = _OTHER_LENGTH.get(key) or f"{key}={format_value(nearest)}"
    return fixes


def has(backend: str, key: str, value: object, version: str | None = None) -> bool:
    support = backends.get(backend).support_for(version).get(key)
    allowed = support.allowed(key) if support else None
    return allowed is None or value in allowed


def _env(run: Run, backend: Backend, facts: Facts) -> Iterator[Finding]:
    env = run.env
    if not env.is_portable:
        built_in = [key for key in ("env.train_data", "env.eval_data") if run.value(key) in envs.DATA_SETS]
        for key in (*built_in, *(key for key in PORTABLE_KEYS if run.value(key) != keys.DEFAULTS[key])):
            message = (
                f"{key}={format_value(run.value(key))} would be ignored: without env.reward the env is a framework's "
                "own. Add env.reward=FILE.py:FUNCTION, or a built-in such as env.reward=math."
            )
            yield error("env-not-portable", message, key, "env.reward")
    elif backend.reads_data_files and backend.layout_for(run) is None:
        message = (
            f"{backend.title} has no adapter for env.reward, and reads only files in its own layout. "
            "Use env=gsm8k, env=dapo or env=native."
        )
        yield error("env-not-portable", message, "env.train_data", "env.reward")
    if facts.env and (data := facts.env.data).train_rows < run.algorithm.prompts_per_step:
        fix = f"Try algorithm.prompts_per_step={data.train_rows}" if data.train_rows else "Add rows"
        held_out = f", after {data.eval_rows:,} held out" if data.held_out else ""
        message = (
            f"A step takes {run.algorithm.prompts_per_step} prompts, but {env.train_data} has {data.train_rows:,} to "
            f"train on{held_out}. {fix}{', or give env.eval_data' if data.held_out else ''}."
        )
        yield error("too-few-prompts", message, "algorithm.prompts_per_step", "env.train_data")


def _length(run: Run) -> Iterator[Finding]:
    if run.run.steps is None and run.run.epochs is None:
        yield error(
            "no-length",
            "The run has no length.",
            "run.steps",
            "run.epochs",
            fix=["run.steps=100"],
            otherwise="run.epochs=1",
        )
    elif run.run.steps is not None and run.run.epochs:
        message = f"run.steps={run.run.steps} and run.epochs={run.run.epochs} both give the length."
        yield error("two-lengths", message, "run.steps", "run.epochs", fix=["run.epochs=null"])


def _algorithm(run: Run) -> Iterator[Finding]:
    algorithm, samples = run.algorithm, run.algorithm.samples_per_step
    if samples % algorithm.minibatches:
        nearest = next(n for n in range(min(algorithm.minibatches, samples, 4096), 0, -1) if samples % n == 0)
        message = (
            f"{algorithm.prompts_per_step} prompts x {algorithm.group_size} samples = {samples} cannot be cut into "
            f"{algorithm.minibatches} equal mini-batches."
        )
        yield error(
            "batch-not-divisible",
            message,
            "algorithm.minibatches",
            "algorithm.prompts_per_step",
            "algorithm.group_size",
            fix=[f"algorithm.minibatches={nearest}"],
        )
    if algorithm.loss_aggregation == "constant" and algorithm.loss_divisor is None:
        usual = run.rollout.max_response_tokens or run.rollout.max_total_tokens or 1024
        message = "algorithm.loss_aggregation=constant needs its constant."
        yield error(
            "missing-value",
            message,
            "algorithm.loss_divisor",
            "algorithm.loss_aggregation",
            fix=[f"algorithm.loss_divisor={usual}"],
        )


def _combinations(run: Run) -> Iterator[Finding]:
    algorithm, rollout, optim = run.algorithm, run.rollout, run.optim
    if algorithm.dual_clip and algorithm.policy_loss != "ppo":
        message = f"algorithm.policy_loss={algorithm.policy_loss} has no dual clip."
        yield error(
            "conflict", message, "algorithm.dual_clip", "algorithm.policy_loss", fix=["algorithm.dual_clip=null"]
        )
    if algorithm.baseline == "leave_one_out" and (algorithm.normalize_by_std or algorithm.group_size == 1):
        message = "algorithm.baseline=leave_one_out takes groups of 2 or more, and is not divided by their spread."
        yield error(
            "conflict",
            message,
            "algorithm.baseline",
            "algorithm.normalize_by_std",
            fix=["algorithm.normalize_by_std=false", f"algorithm.group_size={max(2, algorithm.group_size)}"],
        )
    if algorithm.dynamic_sampling and algorithm.group_size == 1:
        message = "Dynamic sampling would drop every group of one."
        yield error(
            "conflict", message, "algorithm.dynamic_sampling", "algorithm.group_size", fix=["algorithm.group_size=8"]
        )
    if algorithm.overlong_fraction and rollout.max_response_tokens is None:
        message = "The overlong penalty needs rollout.max_response_tokens."
        yield error(
            "conflict",
            message,
            "algorithm.overlong_fraction",
            "rollout.max_response_tokens",
            fix=["algorithm.overlong_fraction=0"],
        )
    if optim.micro_batch_size and optim.micro_batch_tokens:
        message = "optim.micro_batch_size and optim.micro_batch_tokens both size a forward pass."
        yield error(
            "conflict",
            message,
            "optim.micro_batch_size",
            "optim.micro_batch_tokens",
            fix=["optim.micro_batch_size=null"],
        )
    if rollout.separate_gpus and run.training_gpus < 1:
        message = f"rollout.separate_gpus={rollout.separate_gpus} leaves none of the {run.hardware.gpus} GPUs to train."
        yield error(
            "conflict",
            message,
            "rollout.separate_gpus",
            "hardware.nodes",
            fix=[f"rollout.separate_gpus={run.hardware.gpus // 2}"],
        )


def _token_limits(run: Run) -> Iterator[Finding]:
    rollout, total = run.rollout, run.rollout.max_total_tokens
    longest = total or (rollout.max_prompt_tokens or 0) + (rollout.max_response_tokens or 0)
    if (shape := run.model.architecture) and shape.context_tokens and longest > shape.context_tokens:
        limits = {key: run.value(key) for key in _TOKEN_LIMITS if run.value(key)}
        fix = " ".join(f"{key}={max(1, value * shape.context_tokens // longest)}" for key, value in limits.items())
        message = f"Samples may reach {longest} tokens, but the model was made for {shape.context_tokens}. Try {fix}."
        yield warning("longer-than-context", message, "rollout.max_prompt_tokens", "rollout.max_response_tokens")


def unused_weights(composed: Composed, command: Command) -> Iterator[Finding]:
    """A site lists a model in every format, but whoever types a path expects those weights to be trained."""
    key, run = "model.megatron_checkpoint", composed.run
    is_used = any(key in argument.keys for argument in command.arguments)
    if run.model.megatron_checkpoint and not is_used and composed.settings.origins[key].rank > Rank.SITE:
        message = f"backend={run.backend.name} would ignore {key}, and start from model.path."
        yield error("unsupported", message, key, fix=[f"{key}=null"])


def check_left_behind(composed: Composed, *, allow_left_behind: bool) -> Iterator[Finding]:
    run, settings = composed.run, composed.settings
    backend_is_swept = any(override.key == "backend" and override.is_swept for override in composed.overrides)
    harmless = [key for key in settings.left_behind if key != "backend.entrypoint"]
    deciding = [key for key in settings.left_behind if key == "backend.entrypoint"]
    for other in sorted(run.native.keys() - {run.backend.name}):
        for name in run.native[other]:
            key = f"native.{other}.{name}"
            origin = settings.origins[key]
            if origin.rank == Rank.COMMAND_LINE and not backend_is_swept:
                message = (
                    f"{key} would be ignored, as the backend is {run.backend.name}. Remove it, or add backend={other}."
                )
                yield error("native-key-for-other-backend", message, key)
            elif origin.rank == Rank.COMMAND_LINE or backends.get(other).leaves_maths_alone(name):
                harmless.append(key)
            else:
                deciding.append(key)

    moved = f"backend={run.backend.name} leaves behind"
    if deciding:
        message = f"{moved} what may change the result: {_listing(deciding, composed)}."
        if allow_left_behind:
            yield note("left-behind-allowed", message, *deciding)
        else:
            yield error("left-behind", f"{message} Add --allow-left-behind to run without them.", *deciding)
    if harmless:
        yield note("left-behind", f"{moved}: {_listing(harmless, composed)}.", *harmless)


def _listing(keys: list[str], composed: Composed) -> str:
    entrypoint = composed.settings.left_behind.get("backend.entrypoint")
    names = {"backend.entrypoint": f"the entry point {format_value(entrypoint)}"}
    return ", ".join(names.get(key) or (key.split(".", 2)[2] if key.startswith("native.") else key) for key in keys)
