"""A Run as SkyRL's keys. SkyRL counts batches in prompts, the warm-up in updates, and all else in rollouts.

A key that SkyRL would not read in this run has the value None: it is left out, but still belongs to its Run key.
"""

from __future__ import annotations

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rlrun.backends.base import Setting
from rlrun.backends.mapping import (
    LENGTH_KEYS,
    UPDATE_KEYS,
    eval_interval,
    if_set,
    micro_batch_size,
    only_if,
    renamed,
    required,
    several_files,
    template_settings,
    within_context,
)
from rlrun.backends.skyrl import env
from rlrun.backends.skyrl.versions import (
    ALGORITHM,
    CHAT_TEMPLATE,
    ENGINE,
    MEGATRON_OPTIMIZER,
    OPTIMIZER,
    native_keys,
    version_of,
)
from rlrun.config.schema import Run

ESTIMATOR, LOSS = f"{ALGORITHM}.advantage_estimator", f"{ALGORITHM}.policy_loss_type"
REDUCTION, KL_TYPE = f"{ALGORITHM}.loss_reduction", f"{ALGORITHM}.kl_estimator_type"
CRITIC, CRITIC_BATCH = "trainer.critic.model.path", "trainer.critic_mini_batch_size"
CRITIC_SPLIT, CRITIC_OFFLOAD = "trainer.critic.sequence_parallel_size", "trainer.critic.fsdp_config.cpu_offload"
SHARED_REFERENCE = "trainer.placement.colocate_policy_ref"

DATA = {"env.train_data": "data.train_data", "env.eval_data": "data.val_data"}
CHECKPOINTS, EXPORTS = "checkpoints", "exports"
RARELY = 100_000
"""SkyRL saves at a run's end only if it has a save interval."""

RENAMES = {
    "trainer.train_batch_size": "algorithm.prompts_per_step",
    "trainer.update_epochs_per_batch": "algorithm.passes",
    "trainer.policy.model.lora.rank": "model.lora.rank",
    "trainer.gradient_checkpointing": "model.recompute",
    "trainer.seed": "run.seed",
    f"{OPTIMIZER}.lr": "optim.lr",
    f"{OPTIMIZER}.weight_decay": "optim.weight_decay",
    "generator.n_samples_per_prompt": "algorithm.group_size",
    "generator.max_turns": "rollout.max_turns",
    "generator.sampling_params.temperature": "rollout.temperature",
    "generator.sampling_params.top_p": "rollout.top_p",
    f"{ENGINE}.tensor_parallel_size": "rollout.engine_gpus",
    f"{ENGINE}.gpu_memory_utilization": "rollout.engine_memory_fraction",
}
EVAL_RENAMES = {
    "generator.eval_n_samples_per_prompt": "rollout.eval_samples",
    "generator.eval_sampling_params.temperature": "rollout.eval_temperature",
    "generator.eval_sampling_params.top_p": "rollout.eval_top_p",
}
MEGATRON_RENAMES = {
    "tensor_model_parallel_size": "model.parallel.tensor",
    "pipeline_model_parallel_size": "model.parallel.pipeline",
    "context_parallel_size": "model.parallel.context",
    "expert_model_parallel_size": "model.parallel.expert",
}
ESTIMATORS = {"group_mean": "grpo", "leave_one_out": "rloo", "batch_mean": "reinforce++", "critic": "gae"}
LOSSES = {"ppo": "regular", "gspo": "gspo", "cispo": "cispo"}
REDUCTIONS = {"token_mean": "token_mean", "sequence_mean": "sequence_mean", "constant": "seq_mean_token_sum_norm"}
SCHEDULERS = {"constant": "constant_with_warmup", "cosine": "cosine", "linear": "linear"}
WINDOW = f"{ENGINE}.engine_init_kwargs.max_model_len"


class Placement(NamedTuple):
    """The GPUs of one model: whole nodes, or a part of one."""

    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


class Lengths(NamedTuple):
    """SkyRL's token limits. Each is None where the Run neither gives nor implies a limit."""

    prompt: int | None
    response: int | None
    """Of one turn."""
    context: int | None
    """The longest conversation after which another turn starts."""


def managed_settings(run: Run, steps: int, run_dir: Path) -> Iterator[Setting]:
    yield from _paths(run, run_dir)
    yield from _data(run, run_dir)
    yield from renamed(run, RENAMES)
    yield from template_settings(run, "generator.chat_template_kwargs")
    yield from _sampling(run, "generator.sampling_params")
    yield from _policy_loss(run)
    yield from _loss_terms(run)
    yield from _optimizer(run)
    yield from _batches(run)
    yield from _evaluation(run)
    yield from _layout(run)
    yield from _intervals(run, steps)


def default_settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    forward = None if run.optim.micro_batch_tokens else micro_batch_size(run)
    yield Setting("trainer.micro_forward_batch_size_per_gpu", forward, ("optim.micro_batch_size",))
    yield Setting("trainer.logger", "console", ("backend.name",))
    yield Setting("trainer.run_name", run.run.name or run_dir.name, ("run.name",))
    yield Setting(WINDOW, engine_window(run), LENGTH_KEYS)
    if has_critic(run):
        yield Setting(CRITIC, required(run, "model.path"), ("model.path",))
        yield Setting(CRITIC_BATCH, prompts_per_update(run), ("algorithm.minibatches", "algorithm.prompts_per_step"))
        yield from renamed(run, {CRITIC_SPLIT: "model.parallel.context", CRITIC_OFFLOAD: "optim.offload"})
    for role, gpus in own_gpus(run).items():
        yield from _placed(role, gpus, "hardware.reserved_gpus", "hardware.reserved_gpus")


def nulls(run: Run) -> list[Setting]:
    """List the keys to write as null. With a custom template, agent_loop fails on the default log-probabilities."""
    native, usual = native_keys(run), version_of(run).table().default("generator.sampling_params.logprobs")
    if not native.get(CHAT_TEMPLATE) or usual is None or run.algorithm.tis_cap:
        return []
    sections = ("sampling_params", "eval_sampling_params") if eval_interval(run) else ("sampling_params",)
    names = (f"generator.{section}.logprobs" for section in sections)
    return [Setting(name, None, (native.key(CHAT_TEMPLATE),)) for name in names if name not in native]


def estimator(run: Run) -> object:
    baseline = run.algorithm.baseline
    return native_keys(run).get(ESTIMATOR) if baseline == "native" else ESTIMATORS.get(baseline)


def has_critic(run: Run) -> bool:
    """Tell whether a critic is trained. An estimator of the user's has one if it is given its weights."""
    return estimator(run) == "gae" or (run.algorithm.baseline == "native" and bool(native_keys(run).get(CRITIC)))


def prompts_per_update(run: Run) -> int:
    return run.algorithm.prompts_per_step // run.algorithm.minibatches


def placement(run: Run, gpus: int | None = None) -> Placement:
    """Lay out the GPUs that train the policy, or as many as are given."""
    gpus = gpus or run.training_gpus
    per_node = max(1, min(gpus, run.hardware.gpus_per_node))
    return Placement(max(1, gpus // per_node), per_node)


def own_gpus(run: Run) -> dict[str, Placement]:
    """Return the GPUs of each model that does not share the policy's: trainer.py, build_models."""
    native, found = native_keys(run), dict[str, Placement]()

    def placed(role: str, usual: Placement) -> Placement:
        return Placement(*map(native.count, placement_keys(role), usual))

    if not run.rollout.separate_gpus:
        return found
    if run.algorithm.uses_reference and native.get(SHARED_REFERENCE) is False:
        found["ref"] = placed("ref", placement(run))
    if has_critic(run):
        left = run.hardware.reserved_gpus - sum(one.gpus for one in found.values())
        found["critic"] = placed("critic", placement(run, max(left, 0)))
    return found


def placement_keys(role: str) -> tuple[str, str]:
    return f"trainer.placement.{role}_num_nodes", f"trainer.placement.{role}_num_gpus_per_node"


def _placed(role: str, gpus: Placement, *keys: str) -> list[Setting]:
    return [Setting(name, size, (key,)) for name, size, key in zip(placement_keys(role), gpus, keys, strict=True)]


def lengths(run: Run) -> Lengths:
    rollout, total = run.rollout, run.rollout.max_total_tokens

    def rest(part: int | None) -> int | None:
        return total - part if total and part and part < total else None

    prompt = rollout.max_prompt_tokens or rest(rollout.max_response_tokens)
    response = rollout.max_response_tokens or rest(rollout.max_prompt_tokens)
    return Lengths(prompt, response, prompt if rollout.max_turns == 1 else rest(response))


def engine_window(run: Run) -> int | None:
    """Choose vLLM's `max_model_len`. The generator of a fork or an entry point may pass the limits, so it gets none."""
    (_, response, context), version = lengths(run), version_of(run)
    is_fork = run.backend.checkout and version.table().entries.keys() != version.recorded_table().entries.keys()
    if not (response and context) or run.rollout.engine == "sglang" or run.backend.entrypoint or is_fork:
        return None
    return within_context(run, context + response)


def _whole(number: float | None) -> float | None:
    """Make an integer of a whole number. SkyRL declares some as integers, and converts nothing."""
    return int(number) if number is not None and number == int(number) else number


def _paths(run: Run, run_dir: Path) -> Iterator[Setting]:
    def folder(key: str, name: str) -> Setting:
        return Setting(key, str(run_dir / name), ("run.root",))

    yield Setting("trainer.policy.model.path", required(run, "model.path"), ("model.path",))
    yield folder("trainer.ckpt_path", CHECKPOINTS)
    yield folder("trainer.export_path", EXPORTS)
    yield folder("trainer.log_path", "skyrl_logs")
    yield Setting("trainer.resume_mode", "latest", ("run.root",))
    yield from only_if(
        run.model.lora.rank,
        Setting("trainer.policy.model.lora.alpha", _whole(run.model.lora.alpha), ("model.lora.alpha",)),
        # The default is one folder under /tmp, which other runs share and other nodes do not.
        folder("trainer.policy.model.lora.lora_sync_path", "lora_sync"),
    )


def _data(run: Run, run_dir: Path) -> Iterator[Setting]:
    if run.env.is_portable:
        # The `datasets` library takes a path for a pattern.
        train, held_out = (glob.escape(str(file)) for file in (env.LAYOUT.train(run_dir), env.LAYOUT.eval(run_dir)))
        yield Setting("environment.env_class", env.ENV_CLASS, ("env.reward",))
    else:
        train, held_out = required(run, "env.train_data"), required(run, "env.eval_data")
    for (key, name), file, is_read in zip(DATA.items(), (train, held_out), (True, eval_interval(run)), strict=True):
        if not several_files(native_keys(run), name, key):
            yield from only_if(is_read, Setting(name, [file], (key,)))


def _algorithm(name: str, value: bool | float | str | None, *keys: str) -> Setting:
    return Setting(f"{ALGORITHM}.{name}", value, tuple(f"algorithm.{key}" for key in keys))


def _policy_loss(run: Run) -> Iterator[Setting]:
    algorithm = run.algorithm
    may_normalize = algorithm.baseline in ("group_mean", "native")
    yield _algorithm("advantage_estimator", ESTIMATORS.get(algorithm.baseline), "baseline")
    yield from only_if(may_normalize, _algorithm("grpo_norm_by_std", algorithm.normalize_by_std, "normalize_by_std"))
    yield _algorithm("dynamic_sampling.type", "filter" if algorithm.dynamic_sampling else None, "dynamic_sampling")

    has_dual_clip = algorithm.dual_clip and algorithm.policy_loss in ("ppo", "native")
    loss = "dual_clip" if has_dual_clip else LOSSES.get(algorithm.policy_loss)
    yield _algorithm("policy_loss_type", loss, "policy_loss", "dual_clip")
    yield _algorithm("clip_ratio_c", algorithm.dual_clip, "dual_clip")
    is_cispo = (native_keys(run).get(LOSS) if algorithm.policy_loss == "native" else loss) == "cispo"
    for prefix, is_read in (("", not is_cispo), ("cispo.cispo_", is_cispo)):
        yield from only_if(
            is_read,
            _algorithm(f"{prefix}eps_clip_low", algorithm.clamp_eps_lower, "clamp_eps_lower"),
            _algorithm(f"{prefix}eps_clip_high", algorithm.clamp_eps_upper, "clamp_eps_upper"),
        )

    yield _algorithm("loss_reduction", REDUCTIONS.get(algorithm.loss_aggregation), "loss_aggregation")
    yield from only_if(
        algorithm.loss_aggregation == "constant" and version_of(run).has_divisor,
        _algorithm("max_seq_len", _whole(algorithm.loss_divisor), "loss_divisor"),
    )


def _loss_terms(run: Run) -> Iterator[Setting]:
    # Each of these coefficients acts only once its own switch is on.
    algorithm, version = run.algorithm, version_of(run)
    yield _algorithm("use_kl_loss", algorithm.kl_beta > 0, "kl_beta")
    yield _algorithm("use_kl_in_reward", algorithm.kl_reward_beta > 0, "kl_reward_beta")
    # The two kinds of KL share a coefficient and an estimator.
    if algorithm.kl_reward_beta:
        yield _algorithm("kl_loss_coef", algorithm.kl_reward_beta, "kl_reward_beta")
        yield _algorithm("kl_estimator_type", "k1", "kl_reward_beta")
    else:
        yield from only_if(
            algorithm.kl_beta,
            _algorithm("kl_loss_coef", algorithm.kl_beta, "kl_beta"),
            _algorithm("kl_estimator_type", algorithm.kl_estimator, "kl_estimator"),
        )

    yield _algorithm("use_entropy_loss", algorithm.entropy_bonus > 0, "entropy_bonus")
    yield _algorithm("entropy_loss_coef", algorithm.entropy_bonus or None, "entropy_bonus")

    cap = algorithm.tis_cap
    yield from only_if(
        not version.has_off_policy_correction,
        _algorithm("use_tis", cap is not None, "tis_cap"),
        _algorithm("tis_imp_ratio_cap", cap, "tis_cap"),
    )
    yield from only_if(
        cap and version.has_off_policy_correction,
        _algorithm("off_policy_correction.tis_ratio_type", "token", "tis_cap"),
        _algorithm("off_policy_correction.token_tis_ratio_clip_high", cap, "tis_cap"),
    )
    if cap:
        yield Setting("generator.sampling_params.logprobs", version.sampled_logprobs, ("algorithm.tis_cap",))


def _optimizer(run: Run) -> Iterator[Setting]:
    optim, is_megatron = run.optim, run.training_engine == "megatron"
    yield Setting(f"{OPTIMIZER}.scheduler", SCHEDULERS.get(optim.schedule), ("optim.schedule",))
    warmup = optim.warmup_steps * run.algorithm.updates_per_step
    yield Setting(f"{OPTIMIZER}.num_warmup_steps", warmup, ("optim.warmup_steps", *UPDATE_KEYS))
    yield Setting(f"{OPTIMIZER}.max_grad_norm", optim.grad_clip or 0.0, ("optim.grad_clip",))

    betas_by_name = is_megatron and not version_of(run).has("@betas_for_megatron")
    betas = ("optim.adam_beta1", "optim.adam_beta2")
    yield from only_if(not betas_by_name, Setting(f"{OPTIMIZER}.adam_betas", [run.value(key) for key in betas], betas))
    by_name = {f"{MEGATRON_OPTIMIZER}.{key.removeprefix('optim.')}": key for key in betas}
    yield from only_if(betas_by_name, *renamed(run, by_name))

    offload = ("optim.offload",)
    yield from only_if(not is_megatron, Setting("trainer.policy.fsdp_config.cpu_offload", optim.offload, offload))
    yield from only_if(
        is_megatron,
        Setting(f"{MEGATRON_OPTIMIZER}.adam_eps", optim.adam_eps, ("optim.adam_eps",)),
        Setting(f"{MEGATRON_OPTIMIZER}.optimizer_cpu_offload", optim.offload, offload),
    )
    if is_megatron and optim.offload:
        yield Setting(f"{MEGATRON_OPTIMIZER}.optimizer_offload_fraction", 1.0, offload)
        yield Setting(f"{MEGATRON_OPTIMIZER}.use_precision_aware_optimizer", True, offload)


def _batches(run: Run) -> Iterator[Setting]:
    prompts, budget, limits = prompts_per_update(run), run.optim.micro_batch_tokens, lengths(run)
    yield Setting("trainer.policy_mini_batch_size", prompts, ("algorithm.minibatches", "algorithm.prompts_per_step"))
    yield Setting("trainer.max_tokens_per_microbatch", budget, ("optim.micro_batch_tokens",))
    samples = None if budget else micro_batch_size(run)
    yield Setting("trainer.micro_train_batch_size_per_gpu", samples, ("optim.micro_batch_size",))

    yield Setting("trainer.max_prompt_length", limits.prompt, ("rollout.max_prompt_tokens",))
    yield Setting("generator.sampling_params.max_generate_length", limits.response, ("rollout.max_response_tokens",))
    limit = "rollout.max_prompt_tokens" if run.rollout.max_turns == 1 else "rollout.max_total_tokens"
    yield Setting("generator.max_input_length", limits.context, (limit,))


def _sampling(run: Run, section: str) -> Iterator[Setting]:
    return if_set(run, {f"{section}.top_k": "rollout.top_k", f"{section}.stop": "rollout.stop"})


def _evaluation(run: Run) -> Iterator[Setting]:
    every, length = eval_interval(run), lengths(run).response
    yield Setting("trainer.eval_interval", every or -1, ("run.eval_every",))
    yield from only_if(
        every,
        Setting("trainer.eval_before_train", True, ("run.eval_every",)),
        *renamed(run, EVAL_RENAMES),
        *_sampling(run, "generator.eval_sampling_params"),
        # Setting any of the evaluation's sampling keys would reset its length to 1,024.
        Setting("generator.eval_sampling_params.max_generate_length", length, ("rollout.max_response_tokens",)),
    )


def _layout(run: Run) -> Iterator[Setting]:
    rollout, is_megatron = run.rollout, run.training_engine == "megatron"
    fsdp = "fsdp2" if version_of(run).has("@fsdp1") else "fsdp"
    yield Setting("trainer.strategy", "megatron" if is_megatron else fsdp, ("backend.engine",))
    yield Setting("trainer.placement.colocate_all", not rollout.separate_gpus, ("rollout.separate_gpus",))
    yield Setting(f"{ENGINE}.backend", rollout.engine or "vllm", ("rollout.engine",))
    engines = run.generating_gpus // rollout.engine_gpus
    yield Setting(f"{ENGINE}.num_engines", engines, ("rollout.engine_gpus", "rollout.separate_gpus"))

    # The other models inherit neither the policy's GPUs nor its parallelism.
    apart, size_keys = own_gpus(run), ("hardware.nodes", "hardware.gpus_per_node")
    if has_critic(run) and "critic" not in apart:
        yield from _placed("critic", placement(run), *size_keys)
    for role, is_built in (("policy", True), ("ref", run.algorithm.uses_reference)):
        ulysses = {f"trainer.{role}.sequence_parallel_size": "model.parallel.context"}
        megatron = {f"trainer.{role}.megatron_config.{name}": key for name, key in MEGATRON_RENAMES.items()}
        yield from only_if(
            is_built,
            *([] if role in apart else _placed(role, placement(run), *size_keys)),
            *only_if(not is_megatron, *renamed(run, ulysses)),
            *only_if(is_megatron, *renamed(run, megatron)),
        )


def _intervals(run: Run, steps: int) -> Iterator[Setting]:
    settings = run.run
    # SkyRL stops at the nearer of its two limits, and an epoch has at least one step.
    length = "run.epochs" if settings.steps is None else "run.steps"
    yield Setting("trainer.epochs", run.value(length), (length,))
    cap = Setting("trainer.max_training_steps", steps or None, (length,))
    yield from only_if(version_of(run).has_step_limit, cap)
    interval = -1 if run.evaluates_only else settings.save_every or RARELY
    yield Setting("trainer.ckpt_interval", interval, ("run.save_every",))
    # rlrun removes the old ones itself.
    yield Setting("trainer.max_ckpts_to_keep", -1, ("run.keep_checkpoints",))
