"""Checks of a composed run that hold on every backend."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rlrun import backends, envs
from rlrun.backends.base import Backend, Command, Facts
from rlrun.backends.support import Support
from rlrun.config import keys
from rlrun.config.architecture import Architecture, differing_size
from rlrun.config.compose import Composed
from rlrun.config.gpus import GPUS
from rlrun.config.layers import Rank
from rlrun.config.overrides import assignment, format_value, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning
from rlrun.plan.checks import no_effect
from rlrun.plan.native_env import PORTABLE_KEYS

_TOKEN_LIMITS = ("rollout.max_prompt_tokens", "rollout.max_response_tokens", "rollout.max_total_tokens")
_TRAINS_IN_FP8 = re.compile(r"(^|\.)fp8(-format|-param-gather)?$")
_OTHER_LENGTH = {"run.steps": ["run.steps=null", "run.epochs=1"], "run.epochs": ["run.epochs=null", "run.steps=100"]}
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
    yield from _fp8(run)
    yield from no_effect.check(run, facts)


def _fp8(run: Run) -> Iterator[Finding]:
    """Refuse training in FP8 on a GPU without it. Engines can still hold their weights in it there."""
    kind = GPUS.get((run.hardware.gpu or "").lower())
    if kind and not kind.has_fp8 and run.hardware.gpus:
        asking = (name for name, value in run.native_args.items() if value and _TRAINS_IN_FP8.search(name))
        if keys := [f"native.{run.backend.name}.{name}" for name in asking]:
            message = f"{keys[0]} trains in FP8, which the {run.hardware.gpu} does not have."
            fix = [removal(key) for key in keys]
            yield error("no-fp8", message, *keys, "hardware.gpu", fix=fix, otherwise="a GPU such as the h100")


def without_covered(general: Iterable[Finding], of_backend: Sequence[Finding]) -> Iterator[Finding]:
    """Drop each general warning or note for which the backend has its own, more exact finding."""
    covered = {(finding.code, finding.keys[:1]) for finding in of_backend}
    return (one for one in general if one.level == "error" or (one.code, one.keys[:1]) not in covered)


def check_shape(run: Run, in_config_json: Architecture | None) -> Iterator[Finding]:
    """Refuse weights of another shape than the preset's, which Megatron would build and fail to load them into."""
    stated = run.model.architecture
    if name := differing_size(stated, in_config_json):
        key = f"model.architecture.{name}"
        message = (
            f"{key} is {getattr(stated, name)}, but {getattr(in_config_json, name)} in the config.json of "
            f"{run.model.path}, so the preset does not describe this model."
        )
        yield error("shape-mismatch", message, key, "model.path", fix=["model=hf"])


def check_evaluation(run: Run, backend: Backend) -> Iterator[Finding]:
    if run.evaluates_only and (why := backend.why_not_evaluate(run)):
        message = f"run.steps=0 only evaluates, which {backend.title} cannot do here: {why}."
        yield error("cannot-evaluate", message, "run.steps", fix=["run.steps=1"])


def check_overlong(run: Run) -> Iterator[Finding]:
    if run.algorithm.overlong_fraction and run.rollout.max_response_tokens is None:
        message = "The overlong penalty needs rollout.max_response_tokens."
        about = ("algorithm.overlong_fraction", "rollout.max_response_tokens")
        yield error("conflict", message, *about, fix=["algorithm.overlong_fraction=0"])


def check_unused_weights(composed: Composed, command: Command) -> Iterator[Finding]:
    """Refuse a typed checkpoint that the backend would ignore. A site may list a model in every format."""
    key, run = "model.megatron_checkpoint", composed.run
    is_typed = run.model.megatron_checkpoint and composed.settings.origins[key].rank > Rank.SITE
    if is_typed and not any(key in argument.keys for argument in command.arguments):
        message = f"backend={run.backend.name} would ignore {key}, and start from model.path."
        yield error("unsupported", message, key, fix=[f"{key}=null"])


def check_left_behind(composed: Composed, *, allow_left_behind: bool) -> Iterator[Finding]:
    """Report the entry point and native keys of another backend, which this run's backend would not get."""
    run, settings = composed.run, composed.settings
    backend_is_swept = any(override.key == "backend" and override.is_swept for override in composed.overrides)
    harmless = [key for key in settings.left_behind if key != "backend.entrypoint"]
    deciding = [key for key in settings.left_behind if key == "backend.entrypoint"]
    for other in sorted(run.native.keys() - {run.backend.name}):
        for name in run.native[other]:
            key = f"native.{other}.{name}"
            origin = settings.origins[key]
            if origin.rank == Rank.COMMAND_LINE and not backend_is_swept:
                message = f"{key} would be ignored, as the backend is {run.backend.name}."
                fix = [f"backend={other}"]
                yield error("native-key-for-other-backend", message, key, fix=fix, otherwise="remove the key")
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


def _version(run: Run, backend: Backend) -> Iterator[Finding]:
    versions = [version for version in backend.support if version]
    if versions and run.backend.version not in versions and not run.installed:
        message = (
            f"backend.version is {format_value(run.backend.version)}, but rlrun knows the keys of "
            f"{', '.join(versions)} only."
        )
        if len(versions) == 1:
            yield warning("unverified-version", message, "backend.version")
        else:
            fix, otherwise = [f"backend.version={versions[0]}"], "backend.checkout=DIR, whose keys are then read"
            yield error("unknown-version", message, "backend.version", fix=fix, otherwise=otherwise)


def _unsupported(run: Run, backend: Backend) -> Iterator[Finding]:
    name, table = run.backend.name, backend.support_of(run)
    fixes = _refused(run, table)
    if not fixes:
        return
    versions = () if run.installed else backend.support
    elsewhere = [f"backend.version={one}" for one in versions if not _refused(run, backend.support_for(one))][:1]
    usual = {other: backends.get(other).support_for(None) for other in backends.names() if other != name}
    others = [other for other, cells in usual.items() if not _refused(run, cells)]
    if others:
        elsewhere.append(f"backend={' or '.join(others)}")
    trainer = " ".join(filter(None, [backend.title, run.backend.version]))
    for key, fix in fixes.items():
        why = f" ({table[key].note})" if table[key].note and table[key].level != "differs" else ""
        message = f"{key}={format_value(run.value(key))} is not supported by {trainer}{why}."
        having = (one for one, cells in usual.items() if key not in cells or cells[key].covers(key, run.value(key)))
        partly = [one for one in having if one not in others]
        if partly:
            message += f" It is supported by {' and '.join(partly)}, but not with the rest of this run."
        also = fixes.get(_DEMANDED_BY.get(key, ""), [])
        yield error("unsupported", message, key, fix=[*fix, *also], otherwise=", or ".join(elsewhere))


def _refused(run: Run, table: Mapping[str, Support]) -> dict[str, list[str]]:
    """Return each key whose value the backend does not have, with the overrides that give the nearest that it has."""
    fixes = {}
    for key, cell in table.items():
        allowed = cell.allowed(key)
        if allowed is not None and run.value(key) not in allowed:
            value = run.value(key)
            nearest = min(allowed, key=lambda one: abs(one - value) if type(one) is type(value) is int else 0)
            fixes[key] = _OTHER_LENGTH.get(key) or [assignment(key, nearest)]
    return fixes


def _env(run: Run, backend: Backend, facts: Facts) -> Iterator[Finding]:
    env = run.env
    if not env.is_portable:
        built_in = [key for key in keys.DATA if str(run.value(key)) in envs.DATA_SETS]
        for key in (*built_in, *(key for key in PORTABLE_KEYS if run.value(key) != keys.DEFAULTS[key])):
            message = (
                f"{key}={format_value(run.value(key))} would be ignored: without env.reward the env is a framework's "
                "own. Add env.reward=FILE.py:FUNCTION, or a built-in such as env.reward=math."
            )
            yield error("env-not-portable", message, key, "env.reward")
    elif backend.reads_data_files and backend.layout_for(run) is None:
        message = f"{backend.title} has no adapter for env.reward, and reads only files in its own layout."
        about = ("env.train_data", "env.reward")
        yield error("env-not-portable", message, *about, fix=["env=gsm8k"], otherwise="env=dapo, or env=native")
    if facts.env and not env.is_mix and facts.env.data.train_rows < run.algorithm.prompts_per_step:
        data = facts.env.data
        held_out = f", after {data.eval_rows:,} held out" if data.held_out else ""
        source = env.train_data if isinstance(env.train_data, str) else "env.train_data"
        message = (
            f"A step takes {run.algorithm.prompts_per_step} prompts, but {source} has {data.train_rows:,} to "
            f"train on{held_out}."
        )
        about = ("algorithm.prompts_per_step", "env.train_data")
        fix = [f"algorithm.prompts_per_step={data.train_rows}"] if data.train_rows else []
        otherwise = "more rows, or env.eval_data=FILE" if data.held_out else "more rows"
        yield error("too-few-prompts", message, *about, fix=fix, otherwise=otherwise)


def _length(run: Run) -> Iterator[Finding]:
    about = ("run.steps", "run.epochs")
    if run.run.steps is None and run.run.epochs is None:
        yield error("no-length", "The run has no length.", *about, fix=["run.steps=100"], otherwise="run.epochs=1")
    elif run.run.steps is not None and run.run.epochs:
        message = f"run.steps={run.run.steps} and run.epochs={run.run.epochs} both give the length."
        yield error("two-lengths", message, *about, fix=["run.epochs=null"])


def _algorithm(run: Run) -> Iterator[Finding]:
    algorithm, samples = run.algorithm, run.algorithm.samples_per_step
    if samples % algorithm.minibatches:
        nearest = next(n for n in range(min(algorithm.minibatches, samples, 4096), 0, -1) if samples % n == 0)
        message = (
            f"{algorithm.prompts_per_step} prompts x {algorithm.group_size} samples = {samples} cannot be cut into "
            f"{algorithm.minibatches} equal mini-batches."
        )
        about = ["algorithm.minibatches", "algorithm.prompts_per_step", "algorithm.group_size"]
        yield error("batch-not-divisible", message, *about, fix=[f"algorithm.minibatches={nearest}"])
    if algorithm.loss_aggregation == "constant" and algorithm.loss_divisor is None:
        usual = run.rollout.max_response_tokens or run.rollout.max_total_tokens or 1024
        message = "algorithm.loss_aggregation=constant needs its constant."
        about = ["algorithm.loss_divisor", "algorithm.loss_aggregation"]
        yield error("missing-value", message, *about, fix=[f"algorithm.loss_divisor={usual}"])


def _combinations(run: Run) -> Iterator[Finding]:
    algorithm, optim = run.algorithm, run.optim
    if algorithm.dual_clip and algorithm.policy_loss not in ("ppo", "native"):
        message = f"algorithm.policy_loss={algorithm.policy_loss} has no dual clip."
        about = ("algorithm.dual_clip", "algorithm.policy_loss")
        yield error("conflict", message, *about, fix=["algorithm.dual_clip=null"])
    if algorithm.baseline == "leave_one_out" and (algorithm.normalize_by_std or algorithm.group_size == 1):
        message = "algorithm.baseline=leave_one_out takes groups of 2 or more, and is not normalised by their std."
        fix = ["algorithm.normalize_by_std=false", f"algorithm.group_size={max(2, algorithm.group_size)}"]
        yield error("conflict", message, "algorithm.baseline", "algorithm.normalize_by_std", fix=fix)
    if algorithm.baseline == "batch_mean" and not algorithm.normalize_by_std:
        message = "algorithm.baseline=batch_mean always divides by the standard deviation of the rollout."
        about = ("algorithm.normalize_by_std", "algorithm.baseline")
        yield error("conflict", message, *about, fix=["algorithm.normalize_by_std=true"])
    if algorithm.dynamic_sampling and algorithm.group_size == 1:
        message = "Dynamic sampling would drop every group of one."
        about = ("algorithm.dynamic_sampling", "algorithm.group_size")
        yield error("conflict", message, *about, fix=["algorithm.group_size=8"])
    yield from check_overlong(run)
    if optim.micro_batch_size and optim.micro_batch_tokens:
        message = "optim.micro_batch_size and optim.micro_batch_tokens both size a forward pass."
        about = ("optim.micro_batch_size", "optim.micro_batch_tokens")
        yield error("conflict", message, *about, fix=["optim.micro_batch_size=null"])
    key = "hardware.reserved_gpus" if run.policy_gpus < 1 and run.hardware.reserved_gpus else "rollout.separate_gpus"
    if run.value(key) and run.training_gpus < 1:
        gpus = run.policy_gpus if key == "rollout.separate_gpus" else run.hardware.gpus
        message = f"{key}={run.value(key)} leaves none of the {gpus} GPUs to train."
        yield error("conflict", message, key, "hardware.nodes", fix=[f"{key}={gpus // 2}"])


def _token_limits(run: Run) -> Iterator[Finding]:
    rollout, shape = run.rollout, run.model.architecture
    longest = rollout.max_total_tokens or (rollout.max_prompt_tokens or 0) + (rollout.max_response_tokens or 0)
    if shape and shape.context_tokens and longest > shape.context_tokens:
        limits = {key: run.value(key) for key in _TOKEN_LIMITS if run.value(key)}
        fix = [f"{key}={max(1, value * shape.context_tokens // longest)}" for key, value in limits.items()]
        message = f"Samples may reach {longest} tokens, but the model was made for {shape.context_tokens}."
        about = ("rollout.max_prompt_tokens", "rollout.max_response_tokens")
        yield warning("longer-than-context", message, *about, fix=fix)


def _listing(left: list[str], composed: Composed) -> str:
    entrypoint = composed.settings.left_behind.get("backend.entrypoint")
    names = {key: key.split(".", 2)[2] for key in left if key.startswith("native.")}
    names["backend.entrypoint"] = f"the entry point {format_value(entrypoint)}"
    return ", ".join(names.get(key, key) for key in left)
