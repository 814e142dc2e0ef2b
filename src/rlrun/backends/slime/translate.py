"""A Run as slime's flags. slime counts a batch in samples, a warm-up in updates, and all else in rollouts."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlrun.backends.base import Setting
from rlrun.backends.mapping import eval_interval, if_set, micro_batch_size, renamed, required, template_key
from rlrun.backends.mcore import translate as mcore_translate
from rlrun.backends.slime import metrics
from rlrun.backends.slime.metrics import STEP_HOOK
from rlrun.backends.slime.versions import SlimeVersion, version_of
from rlrun.config.schema import Run
from rlrun.envs.layout import Example, Layout

CHECKPOINTS = "checkpoints"
GENERATOR = "custom-generate-function-path"
ROLLOUT_FUNCTION = "rollout-function-path"

ASYNCHRONOUS_ROLLOUT = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
UNEQUAL_REWARDS_FILTER = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
ESTIMATOR, INIT_HOOK = "advantage-estimator", "custom-megatron-init-path"
CRITIC_NODES = "critic-num-nodes"
CRITIC_MODULE = "rlrun_slime_critic"
GENERATOR_MODULE = "rlrun_slime_generate"
EPISODE_MODULE = "rlrun_slime_episodes"
REWARD_MODULE = "rlrun_slime_reward"
_EVALUATION_LIMIT = "eval-max-prompt-len"
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
LONGER_THAN_ANY_RUN = 10**9
PLACEHOLDER_SEQ_LENGTH = 4096
MEMORY_FRACTION = "sglang-mem-fraction-static"
COLOCATED_MEMORY_FRACTION = 0.8
"""As slime's guide advises: the trainer holds some memory before it is offloaded."""

RENAMES = {
    "rollout-batch-size": "algorithm.prompts_per_step",
    "n-samples-per-prompt": "algorithm.group_size",
    "num-steps-per-rollout": "algorithm.minibatches",
    "eps-clip": "algorithm.clamp_eps_lower",
    "eps-clip-high": "algorithm.clamp_eps_upper",
    "eps-clip-c": "algorithm.dual_clip",
    "kl-loss-coef": "algorithm.kl_beta",
    "kl-coef": "algorithm.kl_reward_beta",
    "entropy-coef": "algorithm.entropy_bonus",
    "tis-clip": "algorithm.tis_cap",
    "rollout-temperature": "rollout.temperature",
    "rollout-top-p": "rollout.top_p",
    "rollout-max-prompt-len": "rollout.max_prompt_tokens",
    "rollout-num-gpus-per-engine": "rollout.engine_gpus",
    "partial-rollout": "rollout.partial",
    "rollout-shuffle": "env.shuffle",
    "max-tokens-per-gpu": "optim.micro_batch_tokens",
    "num-gpus-per-node": "hardware.gpus_per_node",
    "num-rollout": "run.steps",
    "num-epoch": "run.epochs",
}

EVALUATION_RENAMES = {
    "eval-temperature": "rollout.eval_temperature",
    "eval-top-p": "rollout.eval_top_p",
    "n-samples-per-eval-prompt": "rollout.eval_samples",
}

ADVANTAGE_ESTIMATORS = {"ppo": "grpo", "gspo": "gspo", "cispo": "cispo"}
"""One flag chooses both the loss and the advantages. These three losses have GRPO's advantages."""
BASELINES = {"batch_mean": "reinforce_plus_plus", "critic": "ppo"}
"""The same flag's values for other advantages, which have PPO's loss."""

KL_TYPES = {"k1": "k1", "k2": "k2", "k3": "low_var_kl"}
"""slime's `k3` lacks the cap at 10."""


def _row(example: Example) -> dict[str, Any]:
    # slime does not tell a reward function whether it is evaluating.
    return {"prompt": example.messages, "label": example.problem, "metadata": {"split": example.split}}


def _row_with_messages(example: Example) -> dict[str, Any]:
    # slime gives a generator the prompt only as text.
    return _row(example) | {"metadata": {"split": example.split, "messages": example.messages}}


LAYOUT, _EPISODE_LAYOUT = Layout("jsonl", _row), Layout("jsonl", _row_with_messages)


def data_layout(run: Run) -> Layout:
    return _EPISODE_LAYOUT if run.env.agents else LAYOUT


def managed_settings(run: Run, steps: int, run_dir: Path) -> Iterator[Setting]:
    yield from renamed(run, RENAMES)
    yield Setting("eval-interval", eval_interval(run), ("run.eval_every",))
    yield from _loss(run)
    yield from _optimizer(run)
    yield from _generation(run)
    yield from _placement(run)
    yield from _memory(run)
    yield from mcore_translate.shape_settings(run)
    yield from _data(run, run_dir)
    yield from _reward(run)
    yield from _checkpoints(run, run_dir)


def default_settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    if run.evaluates_only:  # The v0.3.1 tag builds a schedule even so, and Megatron's must outlast its warm-up.
        yield Setting("lr-decay-iters", run.optim.warmup_steps * run.algorithm.minibatches + 1, ("run.steps",))
    yield Setting("rollout-seed", run.run.seed, ("run.seed",))
    yield Setting("tis-clip-low", None if run.algorithm.tis_cap is None else 0.0, ("algorithm.tis_cap",))
    yield Setting("sequence-parallel", run.model.parallel.tensor > 1, ("model.parallel.tensor",))
    if placeholder_length(run) != PLACEHOLDER_SEQ_LENGTH:
        yield Setting("seq-length", placeholder_length(run), ("model.parallel.context",))


def allocator_variables(run: Run) -> dict[str, str]:
    """Turn expandable segments off. Many shells turn them on, and a job would inherit that."""
    return {ALLOCATOR: "expandable_segments:False"} if offloads_trainer(run) else {}


def estimator(run: Run) -> str:
    algorithm = run.algorithm
    by_loss = ADVANTAGE_ESTIMATORS.get(algorithm.policy_loss, "grpo")
    if algorithm.baseline == "native":
        return str(run.native_args.get(ESTIMATOR, by_loss))
    return BASELINES.get(algorithm.baseline, by_loss)


def has_critic(run: Run) -> bool:
    return estimator(run) == BASELINES["critic"]


def keeps_critic(run: Run) -> bool:
    """Tell whether rlrun's hook saves and resumes the critic. An older slime has flags of its own for its critic."""
    return has_critic(run) and not version_of(run).has(CRITIC_NODES)


def kl_types(version: SlimeVersion) -> dict[str, str]:
    choices = version.table().choices("kl-loss-type")
    return KL_TYPES | {"k1": "kl"} if "kl" in choices and "k1" not in choices else KL_TYPES


def offloads_trainer(run: Run) -> bool:
    """Tell whether the trainer's processes use torch_memory_saver, which refuses expandable segments."""
    native = run.native_args
    by_default = not run.rollout.separate_gpus and not native.get("no-offload-train")
    return bool(by_default or has_critic(run) or native.get("offload-train") or native.get("offload"))


def is_asynchronous(run: Run) -> bool:
    """Tell whether the asynchronous rollout runs. A run that only evaluates has the usual one, which can."""
    return run.rollout.asynchronous and not run.evaluates_only


def evaluates_with_slimes_rollout(run: Run) -> bool:
    return not (run.native_args.get("eval-function-path") or run.native_args.get(ROLLOUT_FUNCTION))


def has_custom_generator(run: Run) -> bool:
    return bool(run.native_args.get(GENERATOR) or run.native_args.get(ROLLOUT_FUNCTION))


def has_native_eval_data(run: Run) -> bool:
    return bool(run.native_args.get("eval-prompt-data") or run.native_args.get("eval-config"))


def response_tokens(run: Run) -> int | None:
    rollout = run.rollout
    if rollout.max_response_tokens is None and rollout.max_total_tokens and rollout.max_prompt_tokens:
        return max(rollout.max_total_tokens - rollout.max_prompt_tokens, 0) or None
    return rollout.max_response_tokens


def context_tokens(run: Run) -> int | None:
    """Return the total limit, where something reads it: slime's generator only derives a prompt limit from it."""
    is_read = has_custom_generator(run) or run.rollout.max_prompt_tokens is None
    return run.rollout.max_total_tokens if is_read else None


def memory_fraction(run: Run) -> float | None:
    """Choose the engine's share. None leaves it to SGLang, which takes itself to be alone on its GPUs."""
    return run.rollout.engine_memory_fraction or (None if run.rollout.separate_gpus else COLOCATED_MEMORY_FRACTION)


def placeholder_length(run: Run) -> int:
    """Choose a --seq-length. slime has no use for it, but Megatron checks that context parallelism can cut it."""
    unit = 2 * run.model.parallel.context
    return math.ceil(PLACEHOLDER_SEQ_LENGTH / unit) * unit


def _loss(run: Run) -> Iterator[Setting]:
    algorithm = run.algorithm
    by_loss, normalize = algorithm.compares_within_groups, ("algorithm.normalize_by_std",)
    choice = ("algorithm.policy_loss", "algorithm.baseline") if by_loss else ("algorithm.baseline",)
    yield Setting(ESTIMATOR, estimator(run), choice)
    over_rollout = algorithm.baseline in BASELINES
    yield Setting("disable-grpo-std-normalization", not (algorithm.normalize_by_std or over_rollout), normalize)
    if over_rollout:
        yield Setting("normalize-advantages", algorithm.normalize_by_std, normalize)
    per_token = algorithm.loss_aggregation == "token_mean"
    yield Setting("calculate-per-token-loss", per_token, ("algorithm.loss_aggregation",))
    # A coefficient does nothing without its switch.
    yield Setting("use-tis", algorithm.tis_cap is not None, ("algorithm.tis_cap",))
    yield Setting("use-kl-loss", algorithm.kl_beta > 0, ("algorithm.kl_beta",))
    if algorithm.kl_reward_beta and not algorithm.kl_beta:  # The two kinds of KL share an estimator.
        yield Setting("kl-loss-type", kl_types(version_of(run))["k1"], ("algorithm.kl_reward_beta",))
    else:
        kl_type = kl_types(version_of(run)).get(algorithm.kl_estimator) if algorithm.kl_beta else None
        yield Setting("kl-loss-type", kl_type, ("algorithm.kl_estimator",))


def _optimizer(run: Run) -> Iterator[Setting]:
    algorithm, optim = run.algorithm, run.optim
    batch_keys = ("algorithm.minibatches", "algorithm.prompts_per_step", "algorithm.group_size")
    yield Setting("global-batch-size", algorithm.samples_per_update, batch_keys)
    warmup_updates = optim.warmup_steps * algorithm.minibatches
    yield Setting("lr-warmup-iters", warmup_updates, ("optim.warmup_steps", "algorithm.minibatches"))
    yield Setting("clip-grad", optim.grad_clip or 0.0, ("optim.grad_clip",))  # 0 is Megatron's "off".
    # Raising run.steps continues a run, but Megatron refuses a checkpoint made for another length.
    yield Setting("override-opt-param-scheduler", optim.schedule == "constant", ("optim.schedule",))
    if metrics.records_rates(run):
        yield Setting(metrics.RATE_HOOK, f"{metrics.RATE_MODULE}.record", ("optim.schedule", "optim.warmup_steps"))


def _generation(run: Run) -> Iterator[Setting]:
    yield Setting("rollout-max-response-len", response_tokens(run), ("rollout.max_response_tokens",))
    yield Setting("rollout-max-context-len", context_tokens(run), ("rollout.max_total_tokens",))
    yield Setting(MEMORY_FRACTION, memory_fraction(run), ("rollout.engine_memory_fraction",))
    yield from if_set(run, {"rollout-top-k": "rollout.top_k", "rollout-stop": "rollout.stop"})
    if variables := run.rollout.template_kwargs:
        keys = tuple(dict.fromkeys(template_key(run, name) for name in variables))
        yield Setting("apply-chat-template-kwargs", json.dumps(variables, separators=(",", ":")), keys)
    if run.env.agents:
        yield Setting(GENERATOR, f"{EPISODE_MODULE}.generate", ("env.interaction", "env.tools"))
    elif run.has_several_eval_temperatures:
        yield Setting(GENERATOR, f"{GENERATOR_MODULE}.generate", ("env.eval_data",))
    # While these two are off, their flags are free for a user's own functions.
    if run.algorithm.dynamic_sampling:
        yield Setting("dynamic-sampling-filter-path", UNEQUAL_REWARDS_FILTER, ("algorithm.dynamic_sampling",))
    if is_asynchronous(run):
        yield Setting(ROLLOUT_FUNCTION, ASYNCHRONOUS_ROLLOUT, ("rollout.asynchronous",))


def training_pool(run: Run) -> tuple[int, int]:
    """Return the nodes that train, and the GPUs of each."""
    per_node = min(run.hardware.gpus_per_node, run.training_gpus)
    if per_node > 0 and run.training_gpus % per_node:  # slime places by the product of the two.
        per_node = math.gcd(per_node, run.training_gpus)
    return run.training_gpus // per_node if per_node > 0 else 0, per_node


def _placement(run: Run) -> Iterator[Setting]:
    nodes, per_node = training_pool(run)
    yield Setting("actor-num-nodes", nodes, ("hardware.nodes", "rollout.separate_gpus"))
    yield Setting("actor-num-gpus-per-node", per_node, ("hardware.gpus_per_node", "rollout.separate_gpus"))
    yield Setting("rollout-num-gpus", run.generating_gpus, ("rollout.separate_gpus",))
    yield Setting("colocate", not run.rollout.separate_gpus, ("rollout.separate_gpus",))


def _memory(run: Run) -> Iterator[Setting]:
    yield Setting("micro-batch-size", micro_batch_size(run), ("optim.micro_batch_size",))
    yield Setting("use-dynamic-batch-size", run.optim.micro_batch_tokens is not None, ("optim.micro_batch_tokens",))
    yield from mcore_translate.training_settings(run)


def _data(run: Run, run_dir: Path) -> Iterator[Setting]:
    if run.env.is_portable:
        train, held_out = str(LAYOUT.train(run_dir)), str(LAYOUT.eval(run_dir))
    else:
        train, held_out = required(run, "env.train_data"), required(run, "env.eval_data")
    yield Setting("prompt-data", train, ("env.train_data",))
    if eval_interval(run):
        yield from renamed(run, EVALUATION_RENAMES)
        if run.env.is_portable or run.env.eval_data or not has_native_eval_data(run):
            yield Setting("eval-prompt-data", ["held_out", held_out], ("env.eval_data",))
    if metrics.records_evaluations(run):
        yield Setting(metrics.EVALUATION_HOOK, metrics.evaluation_hook(run), ("run.eval_every",))


def _reward(run: Run) -> Iterator[Setting]:
    if metrics.records_samples(run):
        yield Setting(metrics.SAMPLE_HOOK, f"{metrics.SAMPLE_MODULE}.record", ("run.save_samples",))
    if metrics.notes_dropped_groups(run) and not run.env.is_portable:
        yield Setting(STEP_HOOK, f"{metrics.SAMPLE_MODULE}.note_drawn", ("run.save_samples",))
    if run.env.is_portable:
        yield Setting("custom-rm-path", f"{REWARD_MODULE}.reward", ("env.reward",))
        if STEP_HOOK not in run.native_args:
            yield Setting(STEP_HOOK, f"{REWARD_MODULE}.settle_step", ("env.reward",))
        # Otherwise a response ends in the text of its stop token.
        yield Setting("rollout-skip-special-tokens", True, ("env.reward",))
        # slime's own limit is for training only, and an evaluation must have the rows that it has elsewhere.
        if run.run.eval_every and _EVALUATION_LIMIT not in run.native_args:
            yield Setting(_EVALUATION_LIMIT, run.rollout.max_prompt_tokens, ("rollout.max_prompt_tokens",))


def _checkpoints(run: Run, run_dir: Path) -> Iterator[Setting]:
    yield Setting("hf-checkpoint", required(run, "model.path"), ("model.path",))
    # Until --load holds a checkpoint slime starts from --ref-load, so one command both starts and resumes.
    start = "model.megatron_checkpoint" if run.model.megatron_checkpoint else "model.path"
    yield Setting("ref-load", required(run, start), (start,))
    yield from (Setting(name, str(run_dir / CHECKPOINTS), ("run.root",)) for name in ("load", "save"))
    if keeps_critic(run):
        yield Setting(INIT_HOOK, f"{CRITIC_MODULE}.install", ("algorithm.baseline",))
    # With any interval slime also saves after its last rollout; with none, never.
    interval = run.run.save_every or run.run.steps or LONGER_THAN_ANY_RUN
    yield Setting("save-interval", interval, ("run.save_every",))
