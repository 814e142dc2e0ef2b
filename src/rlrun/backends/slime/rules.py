"""What slime would refuse, round down, or fail on later."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlrun.backends import mcore
from rlrun.backends.base import Facts
from rlrun.backends.mapping import next_fitting_prompts
from rlrun.backends.slime import flags
from rlrun.backends.slime.dialects import RECORDED, is_recorded
from rlrun.backends.slime.native import key_of
from rlrun.config.keys import DEFAULTS
from rlrun.config.overrides import spell
from rlrun.config.schema import Run
from rlrun.findings import Finding, count, did_you_mean, error, note, warning

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5")
GRADERS = ("math", "dapo", "deepscaler", "f1", "gpqa", "ifbench", "random", "remote_rm")
PLACEHOLDER_SEQ_LENGTH = 4096

_EXPECTED_BY_THE_ADAPTER = {
    "input-key": ("prompt", "env.prompt_column"),
    "label-key": ("label", "env.answer_column"),
    "apply-chat-template": (True, None),
}
"""The values that the converted rows need, and the key that does the job instead."""
_UNDOING_THE_ADAPTER = (
    *("rm-type", "rm-url", "reward-key", "eval-reward-key"),
    *("metadata-key", "eval-input-key", "eval-label-key", "eval-config", "multimodal-keys", "tool-key"),
)


def check(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore.check_model(run, FAMILIES, "slime")
    if run.hardware.device != "cuda":
        message = f"slime needs CUDA GPUs, and hardware={run.hardware.name} has none. Try hardware=1x8h100."
        yield error("needs-cuda", message, "hardware.gpus_per_node")
    elif run.training_gpus > 0:
        yield from _placement(run)
        yield from _batch(run)
    yield from _lengths(run)
    if run.env.is_portable:
        yield from _portable_env(run)
    else:
        yield from _own_reward(run)
        yield from _own_penalty(run)
    yield from _asynchronous(run)
    yield from _schedule(run, facts)
    yield from _oversampling(run)
    yield from _native_pairs(run)


def _placement(run: Run) -> Iterator[Finding]:
    hardware, rollout, per_node = run.hardware, run.rollout, run.hardware.gpus_per_node
    if hardware.nodes > 1 and rollout.separate_gpus % per_node:
        whole = min(math.ceil(rollout.separate_gpus / per_node), hardware.nodes - 1) * per_node
        message = (
            f"rollout.separate_gpus={rollout.separate_gpus} splits a node of {per_node} between training and "
            "generation. On several nodes slime then looks for engines on the wrong host. "
            f"Try rollout.separate_gpus={whole}."
        )
        yield error("layout-not-divisible", message, "rollout.separate_gpus", "hardware.gpus_per_node")

    gpus, shape = flags.generating_gpus(run), run.model.architecture
    # SGLang's own data or pipeline parallelism changes how an engine's GPUs share the heads.
    is_tensor_only = not any(f"sglang-{kind}-size" in run.own_native for kind in ("dp", "pp"))
    heads = shape.attention_heads if shape and is_tensor_only else 0

    def fits(size: int) -> bool:
        tiles_nodes = hardware.nodes == 1 or per_node % size == 0 or size % per_node == 0
        return tiles_nodes and gpus % size == 0 and heads % size == 0

    if not fits(rollout.engine_gpus):
        also = f" and the model's {heads} heads" if heads else ""
        nearest = max(filter(fits, range(1, min(rollout.engine_gpus, gpus) + 1)))
        message = (
            f"rollout.engine_gpus={rollout.engine_gpus} must divide the {count(gpus, 'GPU')} that generate{also}, and "
            f"fill nodes of {per_node} evenly; slime would leave GPUs idle or fail. Try rollout.engine_gpus={nearest}."
        )
        yield error("layout-not-divisible", message, "rollout.engine_gpus", "rollout.separate_gpus")


def _batch(run: Run) -> Iterator[Finding]:
    algorithm, replicas, micro = run.algorithm, mcore.data_parallel(run), flags.micro_batch_size(run)
    if replicas is None or algorithm.samples_per_step % algorithm.minibatches:
        return  # Those are reported first.
    if algorithm.samples_per_update % (replicas * micro):
        message = (
            f"An update's {algorithm.samples_per_update} samples cannot be split over {replicas} data-parallel "
            f"replicas in micro-batches of {micro}; slime's workers would fail as they start. "
            f"Try algorithm.prompts_per_step={next_fitting_prompts(run, replicas * micro)}."
        )
        keys = ("algorithm.prompts_per_step", "algorithm.group_size", "optim.micro_batch_size")
        yield error("batch-not-divisible", message, *keys)


def _lengths(run: Run) -> Iterator[Finding]:
    prompt, context = run.rollout.max_prompt_tokens, flags.context_tokens(run)
    if flags.response_tokens(run) is None and not flags.has_custom_generator(run):
        message = "slime's generator needs a response limit. Add rollout.max_response_tokens=2048."
        yield error("no-length-limit", message, "rollout.max_response_tokens")
    if prompt and context and prompt >= context:
        message = (
            f"slime refuses rollout.max_prompt_tokens={prompt}, which leaves no response under "
            f"rollout.max_total_tokens={context}. Use rollout.max_prompt_tokens=null."
        )
        yield error("conflict", message, "rollout.max_prompt_tokens", "rollout.max_total_tokens")
    ways, length = run.model.parallel.context, run.own_native.get("seq-length", PLACEHOLDER_SEQ_LENGTH)
    if ways > 1 and isinstance(length, int) and length % (2 * ways):
        message = (
            f"Megatron checks that 2 x model.parallel.context={ways} divides --seq-length, which in slime is a "
            f"placeholder of {length}. Add {key_of('seq-length')}={math.ceil(length / (2 * ways)) * 2 * ways}."
        )
        yield error("length-not-divisible", message, "model.parallel.context", key_of("seq-length"))


def _portable_env(run: Run) -> Iterator[Finding]:
    native, because = run.own_native, f"With env.reward={run.env.reward}, rlrun writes slime's rows and grades them"
    for name, (wanted, instead) in _EXPECTED_BY_THE_ADAPTER.items():
        if native.get(name) != wanted:
            also = f" Name your own column with {instead}." if instead else ""
            message = f"{because}, which needs {key_of(name)}={spell(wanted)}.{also}"
            yield error("conflict", message, key_of(name), "env.reward")
    for name in filter(native.get, _UNDOING_THE_ADAPTER):
        message = f"{because}, so {key_of(name)} cannot apply. Add ~{key_of(name)}, or env.reward=null."
        yield error("conflict", message, key_of(name), "env.reward")
    for name in filter(native.get, (flags.GENERATOR, flags.ROLLOUT_FUNCTION)):
        message = (
            f"slime calls env.reward only for samples that {native[name]} leaves without a reward, and their label is "
            "rlrun's record of the row, not the answer. If it grades its own samples, use env.reward=null."
        )
        yield warning("reward-may-be-skipped", message, key_of(name), "env.reward")


def _own_penalty(run: Run) -> Iterator[Finding]:
    for key in ("algorithm.overlong_fraction", "algorithm.overlong_penalty"):
        if run.value(key) != DEFAULTS[key]:
            message = (
                f"slime's own graders cannot apply {key}={run.value(key)}. Use {key}={DEFAULTS[key]}, "
                "or let rlrun grade: env.reward=math, or env.reward=FILE.py:FUNCTION."
            )
            yield error("unsupported", message, key)


def _own_reward(run: Run) -> Iterator[Finding]:
    native, key, field = run.own_native, key_of("rm-type"), key_of("reward-key")
    if native.get("custom-rm-path") or flags.has_custom_generator(run):
        return
    grader = str(native.get("rm-type") or "").removeprefix("boxed_")
    if not grader:
        message = (
            f"env={run.env.name} gives slime no reward. Add env.reward=FILE.py:FUNCTION; or, for rows in slime's "
            f"layout, {key}=math or {key_of('custom-rm-path')}=PACKAGE.MODULE.FUNCTION."
        )
        yield error("no-reward", message, key)
    elif grader not in GRADERS:
        message = (
            f"{key} is {native['rm-type']}, but slime {RECORDED} has only {', '.join(GRADERS)}, and fails at the "
            f"first reward.{did_you_mean(grader, GRADERS, f'{key}=')}"
        )
        yield error("bad-value", message, key) if is_recorded(run) else note("unverified-value", message, key)
    elif grader == "dapo" and not native.get("reward-key"):
        yield error("conflict", f"The grader dapo returns a dict, and slime needs a number. Add {field}=score.", field)
    elif grader not in ("dapo", "remote_rm") and native.get("reward-key"):
        message = f"The grader {grader} returns a number, which has no field {native['reward-key']}. Add ~{field}."
        yield error("conflict", message, field, key)


def _asynchronous(run: Run) -> Iterator[Finding]:
    key = "rollout.asynchronous"
    if not run.rollout.asynchronous:
        return
    if not run.rollout.separate_gpus:
        half = run.hardware.nodes // 2 * run.hardware.gpus_per_node or run.hardware.gpus // 2
        message = f"{key}=true generates while it trains, so it needs its own GPUs. Add rollout.separate_gpus={half}."
        yield error("conflict", message, key, "rollout.separate_gpus")
    if run.run.eval_every and not run.own_native.get("eval-function-path"):
        message = (
            f"slime's asynchronous rollout fails when asked to evaluate, and run.eval_every is {run.run.eval_every}. "
            "Use run.eval_every=null."
        )
        yield error("conflict", message, key, "run.eval_every")
    if run.algorithm.dynamic_sampling and is_recorded(run):
        message = (
            f"In slime {RECORDED} the asynchronous rollout never calls the filter of dynamic sampling. "
            f"Use algorithm.dynamic_sampling=false or {key}=false."
        )
        yield error("conflict", message, key, "algorithm.dynamic_sampling")


def _schedule(run: Run, facts: Facts) -> Iterator[Finding]:
    yield from mcore.check_warmup(run, facts.steps)
    if run.own_native.get("no-load-optim") and (run.optim.warmup_steps or run.optim.schedule != "constant"):
        message = (
            "With --no-load-optim, a restart begins the learning rate's schedule again. "
            "Use optim.schedule=constant optim.warmup_steps=0."
        )
        yield warning("schedule-restarts", message, "optim.schedule", "optim.warmup_steps", key_of("no-load-optim"))


def _oversampling(run: Run) -> Iterator[Finding]:
    key, prompts = key_of("over-sampling-batch-size"), run.algorithm.prompts_per_step
    drawn = run.own_native.get("over-sampling-batch-size") or prompts
    if isinstance(drawn, int) and drawn < prompts:
        message = f"{key}={drawn} must be at least algorithm.prompts_per_step={prompts}. Try {key}={2 * prompts}."
        yield error("conflict", message, key, "algorithm.prompts_per_step")
    has_filter = run.algorithm.dynamic_sampling or "dynamic-sampling-filter-path" in run.own_native
    interrupts = drawn != prompts or has_filter or run.rollout.asynchronous or flags.ROLLOUT_FUNCTION in run.own_native
    if run.rollout.partial and not interrupts:
        message = (
            f"slime waits for all {prompts} prompts of a rollout, so rollout.partial=true has no unfinished sample "
            f"to carry over. Add {key}={2 * prompts}."
        )
        yield warning("no-effect", message, "rollout.partial", key)


def _native_pairs(run: Run) -> Iterator[Finding]:
    """Native flags that pass slime's parser, but need another flag or exclude a setting."""
    native, algorithm = run.own_native, run.algorithm
    companions = {
        "use-stateless-adam": ("no-save-optim", "true", "fails as it builds the optimiser"),
        "no-save-optim": ("no-load-optim", "true", "cannot resume from its own checkpoint"),
        "use-wandb": ("wandb-group", "NAME", "fails as it names the W&B run"),
    }
    for name, (companion, value, failure) in companions.items():
        if native.get(name) and not native.get(companion):
            message = f"With --{name} and no --{companion}, slime {failure}. Add {key_of(companion)}={value}."
            yield error("conflict", message, key_of(name), key_of(companion))
    exclusions = {
        "use-rollout-logprobs": ("algorithm.tis_cap", algorithm.tis_cap is not None, "null"),
        "use-score-centering": ("algorithm.policy_loss", algorithm.policy_loss != "ppo", "ppo"),
    }
    for name, (key, is_set, neutral) in exclusions.items():
        if native.get(name) and is_set:
            message = f"slime refuses --{name} with {key}={run.value(key)}. Use {key}={neutral} or ~{key_of(name)}."
            yield error("conflict", message, key_of(name), key)
