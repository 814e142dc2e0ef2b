"""A Run as verl's keys. verl counts batches in prompts and intervals in rollouts, as a Run does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from rlrun.backends.base import Setting
from rlrun.backends.mapping import (
    LENGTH_KEYS,
    if_set,
    only_if,
    renamed,
    required,
    several_files,
    template_settings,
    within_context,
)
from rlrun.backends.verl import env, metrics, placement
from rlrun.backends.verl.lengths import lengths
from rlrun.backends.verl.versions import (
    ACTOR,
    ADAM_DEFAULTS,
    MODEL,
    REF,
    ROLLOUT,
    inference_engine,
    native_keys,
    on_megatron,
    version_of,
)
from rlrun.config.schema import Run

CHECKPOINTS = "checkpoints"
NEVER = 10**9
_AGENT_WORKERS = 8
USUAL_TOKEN_BUDGET = 16384
DATA = {"env.train_data": "data.train_files", "env.eval_data": "data.val_files"}

RENAMES = {
    "data.train_batch_size": "algorithm.prompts_per_step",
    "data.shuffle": "env.shuffle",
    f"{ACTOR}.clip_ratio_low": "algorithm.clamp_eps_lower",
    f"{ACTOR}.clip_ratio_high": "algorithm.clamp_eps_upper",
    f"{ACTOR}.entropy_coeff": "algorithm.entropy_bonus",
    f"{ACTOR}.ppo_epochs": "algorithm.passes",
    f"{ACTOR}.optim.lr": "optim.lr",
    f"{ACTOR}.optim.weight_decay": "optim.weight_decay",
    f"{MODEL}.tokenizer_path": "model.tokenizer",
    f"{ROLLOUT}.n": "algorithm.group_size",
    f"{ROLLOUT}.temperature": "rollout.temperature",
    f"{ROLLOUT}.top_p": "rollout.top_p",
    f"{ROLLOUT}.tensor_model_parallel_size": "rollout.engine_gpus",
    f"{ROLLOUT}.gpu_memory_utilization": "rollout.engine_memory_fraction",
    f"{ROLLOUT}.val_kwargs.n": "rollout.eval_samples",
    f"{ROLLOUT}.val_kwargs.top_p": "rollout.eval_top_p",
}
MEGATRON_RENAMES = {
    f"{ACTOR}.megatron.tensor_model_parallel_size": "model.parallel.tensor",
    f"{ACTOR}.megatron.pipeline_model_parallel_size": "model.parallel.pipeline",
    f"{ACTOR}.megatron.context_parallel_size": "model.parallel.context",
    f"{ACTOR}.megatron.expert_model_parallel_size": "model.parallel.expert",
    f"{ACTOR}.megatron.optimizer_offload": "optim.offload",
    f"{ACTOR}.megatron.seed": "run.seed",
    f"{ACTOR}.optim.lr_decay_style": "optim.schedule",
    # This engine has optim.betas too, but does not pass it on.
    f"{ACTOR}.optim.override_optimizer_config.adam_beta1": "optim.adam_beta1",
    f"{ACTOR}.optim.override_optimizer_config.adam_beta2": "optim.adam_beta2",
    f"{ACTOR}.optim.override_optimizer_config.adam_eps": "optim.adam_eps",
    f"{MODEL}.lora.rank": "model.lora.rank",
}
FSDP_RENAMES = {
    f"{ACTOR}.fsdp_config.optimizer_offload": "optim.offload",
    f"{MODEL}.enable_gradient_checkpointing": "model.recompute",
    f"{MODEL}.lora_rank": "model.lora.rank",
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": "model.parallel.context",
    f"{ACTOR}.optim.lr_scheduler_type": "optim.schedule",
    f"{ACTOR}.optim.override_optimizer_config.eps": "optim.adam_eps",
}

ESTIMATOR, LOSS = "algorithm.adv_estimator", f"{ACTOR}.policy_loss.loss_mode"
ENGINE, EPOCHS = f"{ROLLOUT}.name", "trainer.total_epochs"
TURNS_SWITCH, WARMUP_SHARE = f"{ROLLOUT}.multi_turn.enable", f"{ACTOR}.optim.lr_warmup_steps_ratio"
MINIBATCH, MICRO_BATCH = f"{ACTOR}.ppo_mini_batch_size", f"{ACTOR}.ppo_micro_batch_size"
REFERENCE_SPLIT = f"{REF}.fsdp_config.ulysses_sequence_parallel_size"
_CORRECTION = "algorithm.rollout_correction"
ESTIMATORS = {"group_mean": "grpo", "leave_one_out": "rloo", "batch_mean": "reinforce_plus_plus", "critic": "gae"}
LOSSES = {"ppo": "vanilla", "gspo": "gspo", "cispo": "cispo"}
KL_TYPES = {"k1": "kl", "k2": "mse", "k3": "low_var_kl"}
AGGREGATIONS = {
    "token_mean": "token-mean",
    "sequence_mean": "seq-mean-token-mean",
    "constant": "seq-mean-token-sum-norm",
}


def managed_settings(run: Run, steps: int, run_dir: Path) -> Iterator[Setting]:
    yield from _engine(run)
    yield from _inputs(run, run_dir)
    yield from renamed(run, RENAMES)
    yield from _advantages(run)
    yield from _loss(run)
    yield from _overlong_penalty(run)
    yield from _batches(run)
    yield from _megatron(run) if on_megatron(run) else _fsdp(run)
    yield from _generation(run)
    yield from placement.managed_settings(run)
    yield from _steps(run, run_dir)


def default_settings(run: Run, run_dir: Path) -> Iterator[Setting]:
    limits, backend, native = lengths(run), ("backend.name",), native_keys(run)
    yield from metrics.default_settings(run, run_dir)
    # Left to itself, `ray.init` counts the machine's cores, which may be too few, or far more than a job may use.
    if placement.starts_its_own_ray(run) and not run.launcher.properties.has_ray_cluster:
        yield Setting(f"{placement.RAY_INIT}.num_cpus", placement.ample_cpus(run), ("hardware.gpus_per_node",))
    yield from env.hook_settings(run, run_dir)
    yield Setting("trainer.critic_warmup", 0, backend)
    yield from _critic(run)
    yield from _other_models_splits(run)
    yield from placement.own_pool_settings(run)
    if not run.env.is_portable:  # Otherwise a long prompt is cut from the left.
        yield Setting("data.filter_overlong_prompts", True, ("rollout.max_prompt_tokens",))
    if not run.evaluates_only:
        yield Setting("trainer.val_before_train", run.run.eval_every is not None, ("run.eval_every",))
    # The passes for the old and the reference probabilities inherit a token budget, but not a number of samples.
    for role in scoring_roles(run):
        if f"{role}.log_prob_micro_batch_size" not in native:
            yield _micro_batch(run, f"{role}.log_prob_micro_batch_size")
    yield Setting(f"{ACTOR}.shuffle", False, backend)
    yield Setting(f"{ROLLOUT}.top_k", -1, backend)
    yield Setting(f"{MODEL}.use_remove_padding", True, backend)
    if run.backend.checkout:
        yield Setting("hydra.run.dir", str(run_dir / "hydra"), ("run.root",))
    if run.algorithm.dynamic_sampling:
        metric = "reward" if version_of(run).has_v1_trainer else "seq_reward"
        yield Setting("algorithm.filter_groups.metric", metric, ("algorithm.dynamic_sampling",))
    if not version_of(run).has_agent_loop:
        if limits and inference_engine(run) == "vllm" and version_of(run).has("@batches_whole_samples"):
            tokens = max(limits.total, 8192)
            yield Setting(f"{ROLLOUT}.max_num_batched_tokens", tokens, ("rollout.max_response_tokens",))
        return
    if limits and inference_engine(run) == "vllm" and version_of(run).has_model_engine:
        yield Setting(f"{ROLLOUT}.max_model_len", within_context(run, limits.total), LENGTH_KEYS)
    if run.env.agents and run.env.max_episodes < _AGENT_WORKERS:  # Each plays at least one.
        yield Setting(f"{ROLLOUT}.agent.num_workers", run.env.max_episodes, ("env.max_episodes",))
    if run.rollout.max_turns > 1:
        yield Setting(f"{ROLLOUT}.agent.default_agent_loop", "tool_agent", ("rollout.max_turns",))
    if run.rollout.separate_gpus:
        yield Setting(f"{ROLLOUT}.checkpoint_engine.backend", "nccl", ("rollout.separate_gpus",))


def eval_data_key(run: Run) -> str:
    """Choose the key of the validation file. verl loads one even if it never evaluates; then any will do."""
    has_file = run.env.eval_data or several_files(native_keys(run), DATA["env.eval_data"], "env.eval_data")
    return "env.eval_data" if has_file or env.evaluates(run) else "env.train_data"


def least_token_budget(run: Run) -> int:
    """Return the budget at which the longest sample fits in one forward pass of the GPUs that share it."""
    limits = lengths(run)
    return -(-limits.total // run.model.parallel.context) if limits else 0


def token_budget(run: Run) -> int | None:
    """Return the tokens in a forward pass, or None where it is sized in samples."""
    if run.optim.micro_batch_size:
        return None
    return run.optim.micro_batch_tokens or max(USUAL_TOKEN_BUDGET, least_token_budget(run))


def has_critic(run: Run) -> bool:
    # verl/trainer/ppo/utils.py, need_critic.
    native, baseline = native_keys(run), run.algorithm.baseline
    if baseline != "native":
        return baseline == "critic"
    return bool(native.get("critic.enable", native.get(ESTIMATOR) == "gae"))


def has_native_turns(run: Run) -> bool:
    """Tell whether native keys decide on the turns, as they must where those have no limit."""
    return TURNS_SWITCH in native_keys(run) and run.rollout.max_turns == 1 and not run.env.is_portable


def native_epochs(run: Run) -> int:
    """Return a native limit in epochs, or 0. It may stand beside `run.steps` where only verl counts the rows."""
    return native_keys(run).count(EPOCHS) if run.run.steps and not run.env.is_portable else 0


def may_end_early(run: Run) -> bool:
    return 0 < native_epochs(run) < (run.run.steps or 0)


def has_larger_minibatch(run: Run) -> bool:
    """Tell whether a native key sets a mini-batch beyond the batch. That is one update, with its loss scaled down."""
    size = native_keys(run).count(MINIBATCH)
    return run.algorithm.minibatches == 1 and size > _minibatch(run) and not version_of(run).has_model_engine


def scoring_roles(run: Run) -> tuple[str, ...]:
    """List the sections that size the passes for the old and the reference probabilities."""
    return (ROLLOUT, REF) if has_reference(run) else (ROLLOUT,)


def has_reference(run: Run) -> bool:
    """Tell whether the reference model is loaded. Before it had a switch for the KL in the reward, it always was."""
    return run.algorithm.uses_reference or not version_of(run).has("algorithm.use_kl_in_reward")


def _critic(run: Run) -> Iterator[Setting]:
    if not has_critic(run):
        return
    yield Setting("critic.model.path", required(run, "model.path"), ("model.path",))
    if "critic.ppo_micro_batch_size" not in native_keys(run):
        yield _micro_batch(run, "critic.ppo_micro_batch_size")
    size, budget = run.optim.micro_batch_size, token_budget(run)
    yield Setting("critic.ppo_max_token_len_per_gpu", budget, ("optim.micro_batch_tokens",))
    if version_of(run).has_model_engine:  # Its trainer sizes the critic's passes by these.
        yield Setting("critic.ppo_infer_max_token_len_per_gpu", budget, ("optim.micro_batch_tokens",))
        yield Setting("critic.ppo_infer_micro_batch_size_per_gpu", size, ("optim.micro_batch_size",))


def _other_models_splits(run: Run) -> Iterator[Setting]:
    """Split the reference model and the critic as the actor is, where Megatron's config does not do so itself."""
    roles = [role for role, is_built in ((REF, has_reference(run)), ("critic", has_critic(run))) if is_built]
    splits = {name: key for name, key in MEGATRON_RENAMES.items() if key.startswith("model.parallel.")}
    for role in roles if on_megatron(run) else ():
        own = {name.replace(ACTOR, role): key for name, key in splits.items()}
        yield from (setting for setting in renamed(run, own) if version_of(run).keys.default(setting.name))


def _engine(run: Run) -> Iterator[Setting]:
    version, keys = version_of(run), ("backend.engine",)
    if version.has("@megatron_config"):
        yield Setting("config-name", "ppo_megatron_trainer", keys)
    elif version.has_model_engine and len(version.engines) > 1:
        yield Setting("model_engine", "megatron" if on_megatron(run) else None, keys)


def _inputs(run: Run, run_dir: Path) -> Iterator[Setting]:
    limits, total = lengths(run), "rollout.max_total_tokens"
    yield Setting(f"{MODEL}.path", required(run, "model.path"), ("model.path",))
    if run.env.is_portable:
        yield from env.managed_settings(run, run_dir)
        # Otherwise a long prompt is cut from the left.
        yield Setting("data.filter_overlong_prompts", True, ("rollout.max_prompt_tokens",))
    else:
        native = native_keys(run)
        for key, name in DATA.items():
            if not several_files(native, name, key):
                source = eval_data_key(run) if key == "env.eval_data" else key
                yield Setting(name, several_files(native, DATA[source], source) or required(run, source), (key,))
    prompt, response = limits or (None, None)
    yield Setting("data.max_prompt_length", prompt, ("rollout.max_prompt_tokens", total))
    yield Setting("data.max_response_length", response, ("rollout.max_response_tokens", total, "rollout.max_turns"))
    yield Setting("data.seed", run.run.seed if run.env.shuffle else None, ("run.seed", "env.shuffle"))


def _advantages(run: Run) -> Iterator[Setting]:
    algorithm = run.algorithm
    yield Setting(ESTIMATOR, ESTIMATORS.get(algorithm.baseline), ("algorithm.baseline",))
    normalize = algorithm.normalize_by_std if algorithm.baseline in ("group_mean", "native") else None
    yield Setting("algorithm.norm_adv_by_std_in_grpo", normalize, ("algorithm.normalize_by_std",))
    beta, keys = algorithm.kl_reward_beta, ("algorithm.kl_reward_beta",)
    yield Setting("algorithm.use_kl_in_reward", beta > 0, keys)
    is_read = beta > 0 or not (algorithm.kl_beta or version_of(run).has("algorithm.use_kl_in_reward"))
    yield from only_if(
        is_read,
        Setting("algorithm.kl_ctrl.kl_coef", beta, keys),
        Setting("algorithm.kl_ctrl.type", "fixed", keys),
        Setting("algorithm.kl_penalty", "kl", keys),
    )
    yield Setting("algorithm.filter_groups.enable", algorithm.dynamic_sampling, ("algorithm.dynamic_sampling",))


def _loss(run: Run) -> Iterator[Setting]:
    algorithm = run.algorithm
    yield Setting(LOSS, LOSSES.get(algorithm.policy_loss), ("algorithm.policy_loss",))
    # verl's dual clip has no switch.
    dual_clip = (algorithm.dual_clip or math.inf) if algorithm.policy_loss in ("ppo", "native") else None
    yield Setting(f"{ACTOR}.clip_ratio_c", dual_clip, ("algorithm.dual_clip",))
    yield from _switched(
        Setting(f"{ACTOR}.use_kl_loss", algorithm.kl_beta > 0, ("algorithm.kl_beta",)),
        {f"{ACTOR}.kl_loss_coef": algorithm.kl_beta},
    )
    estimator = KL_TYPES.get(algorithm.kl_estimator) if algorithm.kl_beta else None
    yield Setting(f"{ACTOR}.kl_loss_type", estimator, ("algorithm.kl_estimator",))

    divisor = algorithm.loss_divisor if algorithm.loss_aggregation == "constant" else None
    mode = "seq-mean-token-sum" if divisor == 1 else AGGREGATIONS.get(algorithm.loss_aggregation)
    yield Setting(f"{ACTOR}.loss_agg_mode", mode, ("algorithm.loss_aggregation", "algorithm.loss_divisor"))
    yield Setting(f"{ACTOR}.loss_scale_factor", None if divisor == 1 else divisor, ("algorithm.loss_divisor",))
    yield from _switched(
        Setting(f"{_CORRECTION}.rollout_is", "token" if algorithm.tis_cap else None, ("algorithm.tis_cap",)),
        {f"{_CORRECTION}.rollout_is_threshold": algorithm.tis_cap, f"{ROLLOUT}.calculate_log_probs": True},
    )


def _overlong_penalty(run: Run) -> Iterator[Setting]:
    limit, keys = run.rollout.max_response_tokens, ("algorithm.overlong_fraction", "rollout.max_response_tokens")
    if not (run.overlong_buffer_tokens and limit):
        return
    buffer = "reward.reward_kwargs.overlong_buffer_cfg"
    yield Setting("reward.reward_manager.name", "dapo", keys)
    yield Setting("reward.reward_kwargs.max_resp_len", limit * run.rollout.max_turns, keys)
    yield Setting(f"{buffer}.enable", True, keys)
    yield Setting(f"{buffer}.len", run.overlong_buffer_tokens, keys)
    yield Setting(f"{buffer}.penalty_factor", run.algorithm.overlong_penalty, ("algorithm.overlong_penalty",))
    yield Setting(f"{buffer}.log", False, keys)


def _batches(run: Run) -> Iterator[Setting]:
    budget = token_budget(run)
    if not has_larger_minibatch(run):
        yield Setting(MINIBATCH, _minibatch(run), ("algorithm.minibatches", "algorithm.prompts_per_step"))
    yield from _switched(
        Setting(f"{ACTOR}.use_dynamic_bsz", budget is not None, ("optim.micro_batch_tokens", "optim.micro_batch_size")),
        {f"{ACTOR}.ppo_max_token_len_per_gpu": budget},
    )
    yield _micro_batch(run, MICRO_BATCH)


def _minibatch(run: Run) -> int:
    algorithm = run.algorithm
    if version_of(run).has("@minibatch_in_prompts"):
        return algorithm.prompts_per_step // algorithm.minibatches
    return algorithm.samples_per_update


def _micro_batch(run: Run, name: str) -> Setting:
    """Size a forward pass for each GPU, or for all together where verl has only that key."""
    size, keys = run.optim.micro_batch_size, ("optim.micro_batch_size",)
    if version_of(run).has(f"{name}_per_gpu"):
        return Setting(f"{name}_per_gpu", size, keys)
    return Setting(name, size and size * max(1, run.training_gpus // run.model.parallel.context), keys)


def _fsdp(run: Run) -> Iterator[Setting]:
    optim, lora = run.optim, run.model.lora
    yield from map(_unless_usual, renamed(run, FSDP_RENAMES))
    if version_of(run).has_model_engine:  # Otherwise the reference model's size follows the actor's.
        yield from renamed(run, {REFERENCE_SPLIT: "model.parallel.context"})
    yield Setting(f"{MODEL}.lora_alpha", lora.alpha if lora.rank else None, ("model.lora.alpha",))
    betas = ("optim.adam_beta1", "optim.adam_beta2")
    yield Setting(f"{ACTOR}.optim.betas", [optim.adam_beta1, optim.adam_beta2], betas)
    # A limit of 0 would zero the gradient.
    yield Setting(f"{ACTOR}.optim.clip_grad", optim.grad_clip or math.inf, ("optim.grad_clip",))


def _megatron(run: Run) -> Iterator[Setting]:
    lora = run.model.lora
    yield from map(_unless_usual, renamed(run, MEGATRON_RENAMES))
    yield Setting(f"{MODEL}.lora.alpha", lora.alpha if lora.rank else None, ("model.lora.alpha",))
    yield Setting(f"{ACTOR}.optim.clip_grad", run.optim.grad_clip or 0.0, ("optim.grad_clip",))
    if run.model.recompute:
        recompute = f"{ACTOR}.megatron.override_transformer_config.recompute"
        yield Setting(f"{recompute}_granularity", "full", ("model.recompute",))
        yield Setting(f"{recompute}_method", "uniform", ("model.recompute",))
        yield Setting(f"{recompute}_num_layers", 1, ("model.recompute",))


def _generation(run: Run) -> Iterator[Setting]:
    rollout, engine = run.rollout, inference_engine(run)
    if engine in ("vllm", "sglang"):
        yield Setting(ENGINE, engine, ("rollout.engine",))
    version, keys = version_of(run), ("rollout.eval_temperature",)
    yield from template_settings(run, "data.apply_chat_template_kwargs")
    yield from if_set(run, {f"{ROLLOUT}.top_k": "rollout.top_k"})
    if rollout.eval_temperature:
        yield from if_set(run, {f"{ROLLOUT}.val_kwargs.top_k": "rollout.top_k"})
    if version.has_agent_loop:
        yield Setting(f"{ROLLOUT}.seed", run.run.seed if engine == "vllm" else None, ("run.seed",))
    else:
        yield Setting(f"{ROLLOUT}.val_kwargs.do_sample", rollout.eval_temperature > 0, keys)
    if version.has_agent_loop or rollout.eval_temperature:
        yield Setting(f"{ROLLOUT}.val_kwargs.temperature", rollout.eval_temperature, keys)
    if has_native_turns(run):
        return
    keys = ("rollout.max_turns",)
    if not version.has_v1_trainer:
        yield Setting(TURNS_SWITCH, rollout.max_turns > 1, keys)
    turns = rollout.max_turns if version.has_agent_loop or rollout.max_turns > 1 else None
    yield Setting(f"{ROLLOUT}.multi_turn.max_assistant_turns", turns, keys)


def _steps(run: Run, run_dir: Path) -> Iterator[Setting]:
    settings = run.run
    # An evaluation takes no step, but verl builds its scheduler all the same, and Megatron's must outlast the warm-up.
    steps = run.optim.warmup_steps + 1 if run.evaluates_only else settings.steps
    yield Setting("trainer.val_only", run.evaluates_only or None, ("run.steps",))
    if run.evaluates_only:
        yield Setting("trainer.val_before_train", True, ("run.steps",))
    total = steps and steps + (not version_of(run).has("@takes_last_step"))
    yield Setting("trainer.total_training_steps", total, ("run.steps",))
    # verl stops at whichever limit comes first, and then does not save. An epoch has at least one step.
    if not native_epochs(run):
        yield Setting(EPOCHS, settings.epochs or steps, ("run.epochs", "run.steps"))
    # With separate GPUs the scheduler moves after each mini-batch.
    warmup = run.optim.warmup_steps * (run.algorithm.minibatches if run.rollout.separate_gpus else 1)
    yield Setting(f"{ACTOR}.optim.lr_warmup_steps", warmup or -1, ("optim.warmup_steps",))
    if not version_of(run).has(f"{ACTOR}.optim.lr_warmup_steps") and warmup and total:
        yield Setting(WARMUP_SHARE, (warmup + 0.5) / total, ("optim.warmup_steps",))  # verl rounds the product down.
    yield Setting("trainer.test_freq", settings.eval_every or -1, ("run.eval_every",))
    # Any positive interval also saves at the last step.
    yield Setting("trainer.save_freq", settings.save_every or settings.steps or NEVER, ("run.save_every",))
    # verl's own pruning frees the disk before a save. Told to keep one, it drops the last before it marks the next.
    is_safe = settings.keep_checkpoints != 1 and not settings.keep_every
    kept = settings.keep_checkpoints if is_safe else None
    yield Setting("trainer.max_actor_ckpt_to_keep", kept, ("run.keep_checkpoints",))
    yield Setting("trainer.default_local_dir", str(run_dir / CHECKPOINTS), ("run.root",))
    yield Setting("trainer.resume_mode", "auto", ("run.root",))


def _unless_usual(setting: Setting) -> Setting:
    """Leave out an argument for the optimiser that is Adam's own default."""
    return setting._replace(value=None) if ADAM_DEFAULTS.get(setting.name) == setting.value else setting


def _switched(switch: Setting, values: dict[str, float | str | None]) -> Iterator[Setting]:
    """Write a switch, and the keys that verl reads only while it is on."""
    yield switch
    yield from only_if(switch.value, *(Setting(name, value, switch.keys) for name, value in values.items()))
