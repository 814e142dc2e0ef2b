"""verl's own keys: which the Run decides, what they take, and which do not go together."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

from rlrun.backends.mapping import native_settings
from rlrun.backends.native.check import Limit, NativeSpec
from rlrun.backends.native.conditions import (
    Condition,
    EffectiveConfig,
    above,
    absent,
    among,
    any_known,
    none_of,
    nonempty,
    on,
    one_of,
)
from rlrun.backends.native.rules import Rule, when
from rlrun.backends.verl import env, translate
from rlrun.backends.verl.versions import (
    ACTOR,
    MODEL,
    REF,
    ROLLOUT,
    inference_engine,
    is_fork,
    native_keys,
    on_megatron,
    version_of,
)
from rlrun.config.overrides import assignment, removal
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, warning

_LOGGING = re.compile(
    r"trainer\.(logger|(project|experiment)_name|log_val_generations|(rollout|validation)_data_dir|val_before_train)"
    r"|hydra\..*|.*(profiler\.|nsight|timeline_json|\.(prometheus|trace)\.).*"
    r"|.*(\.profile_steps|log_stats|(nccl|center)_timeout)"
)
_MEMORY_AND_SPEED = re.compile(
    r".*(_offload|\.offload_policy|workers)|(ray_init|ray_kwargs|transfer_queue)\..*"
    r"|.*\.(checkpoint_engine\.|recompute_).*"
    r"|.*\.(val_batch_size|use_remove_padding|use_torch_compile|use_fused_kernels|use_liger|use_shm|fsdp_size"
    r"|forward_prefetch|reshard_after_forward|max_num_batched_tokens|max_num_seqs|enforce_eager|free_cache_engine"
    r"|enable_chunked_prefill|enable_prefix_caching|layered_summon|load_format|log_prob_max_token_len_per_gpu"
    r"|log_prob_micro_batch_size_per_gpu|entropy_checkpointing|entropy_from_logits_with_chunking)"
)
_ALIASES = {
    **translate.RENAMES,
    **translate.MEGATRON_RENAMES,
    **translate.FSDP_RENAMES,
    translate.REFERENCE_SPLIT: "model.parallel.context",
    f"{ACTOR}.ulysses_sequence_parallel_size": "model.parallel.context",
    f"{ACTOR}.optim.warmup_style": "optim.schedule",
    **dict.fromkeys([f"{ACTOR}.grad_clip", f"{ACTOR}.optim.grad_clip", f"{ACTOR}.optim.clip_grad"], "optim.grad_clip"),
    f"{ACTOR}.clip_ratio": "algorithm.clamp_eps_lower algorithm.clamp_eps_upper",
    f"{ACTOR}.clip_ratio_c": "algorithm.dual_clip",
    f"{ACTOR}.kl_loss_coef": "algorithm.kl_beta",
    f"{ACTOR}.optim.betas": "optim.adam_beta1 optim.adam_beta2",
    f"{ACTOR}.optim.lr_warmup_steps": "optim.warmup_steps",
    f"{ACTOR}.optim.total_training_steps": "run.steps",
    f"{ACTOR}.ppo_max_token_len_per_gpu": "optim.micro_batch_tokens",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": "optim.micro_batch_size",
    "trainer.max_actor_ckpt_to_keep": "run.keep_checkpoints",
    f"{ACTOR}.rollout_n": "algorithm.group_size",
    f"{ROLLOUT}.name": "rollout.engine",
    **dict.fromkeys([f"{ROLLOUT}.prompt_length", "data.max_prompt_length"], "rollout.max_prompt_tokens"),
    **dict.fromkeys([f"{ROLLOUT}.response_length", "data.max_response_length"], "rollout.max_response_tokens"),
    "trainer.nnodes": "hardware.nodes",
    "trainer.n_gpus_per_node": "hardware.gpus_per_node",
    "trainer.save_freq": "run.save_every",
    "trainer.test_freq": "run.eval_every",
    "trainer.total_epochs": "run.epochs",
    "trainer.total_training_steps": "run.steps",
    **dict.fromkeys(["data.seed", "trainer.seed"], "run.seed"),
}
"""Keys whose value means the same under these Run keys."""
_CONFLICTING = {
    **dict.fromkeys(
        [
            f"{ACTOR}.ppo_micro_batch_size",
            *(f"{role}.log_prob_use_dynamic_bsz" for role in (REF, ROLLOUT)),
        ],
        "optim.micro_batch_size",
    ),
    translate.WARMUP_SHARE: "optim.warmup_steps",
    translate.TURNS_SWITCH: "rollout.max_turns",
    f"{ROLLOUT}.val_kwargs.do_sample": "rollout.eval_temperature",
    f"{ROLLOUT}.nnodes": "rollout.separate_gpus",
    "trainer.resume_from_path": "run.init_from",
    "trainer.remove_previous_ckpt_in_save": "run.keep_checkpoints",
}
"""Keys that would undo a Run key, in the versions and engines where it does not become them."""
_FORKS_MAY_SET = re.compile(r"^trainer\.seed$|\.(megatron|override_optimizer_config)\.")
_CHECKOUTS_MAY_SET = re.compile(r"^trainer\.seed$|log_prob_use_dynamic_bsz$")
_READ_BY_FORKS = (
    r"algorithm\.(kl_ctrl\..*|kl_penalty|norm_adv_by_std_in_grpo|rollout_correction\.rollout_is_threshold)"
    rf"|{ACTOR}\.(kl_loss_(coef|type)|clip_ratio(_c)?|ppo_(max_token_len|micro_batch_size)_per_gpu)"
    rf"|{ROLLOUT}\.(val_kwargs\.(temperature|do_sample)|calculate_log_probs|multi_turn\.(enable|max_assistant_turns))"
    rf"|{MODEL}\.lora_alpha"
)
_COUNTS = Limit(
    r".*((?<!dataloader_)num_workers|_parallel_size|\.(num_data_storage_units|max_num_seqs|max_num_batched_tokens"
    r"|max_model_len|val_batch_size|gen_batch_size|log_prob_max_token_len_per_gpu)|ray_init\.num_cpus)",
    ("int",),
    bounds=(1, math.inf),
)
_ANY_TYPE = Limit(r".*(_name|_dtype|nsight_options.*)", ("any",))
_ROLE = r"actor_rollout_ref\.(actor|ref)"
_V1_LIMITS = (
    Limit(f"{_ROLE}.megatron.dtype", choices=("bfloat16", "float16")),
    Limit(f"{_ROLE}.megatron.router_replay.mode", choices=("disabled", "R2", "R3")),
    Limit(
        f"{ACTOR}.optim.(main_grads|exp_avg|exp_avg_sq)_dtype", ("any",), ("fp32", "float32", "bf16", "bfloat16", "32")
    ),
    Limit(f"{ROLLOUT}.mode", choices=("async",)),
    Limit(f"{ROLLOUT}.(pipeline_model|moe_tensor)_parallel_size", ("int",), bounds=(1, 1)),
    Limit(f"{ACTOR}.checkpoint.(save|load)_contents", choices=("model", "optimizer", "extra", "hf_model")),
)
"""verl/workers/config, each dataclass's __post_init__."""
_REGISTERED = (
    Limit("reward.reward_manager.name", choices=("naive", "dapo", "gdpo", "remote")),
    Limit(f"{ROLLOUT}.agent.default_agent_loop", choices=("single_turn_agent", "tool_agent")),
)
"""verl/experimental, the @register of each."""
_ALGORITHM_KEYS = {
    "algorithm.baseline": (
        translate.ESTIMATOR,
        *(f"algorithm.{name}" for name in ("norm_adv_by_std_in_grpo", "kl_penalty", "kl_ctrl.type")),
    ),
    "algorithm.policy_loss": (
        translate.LOSS,
        *(f"{ACTOR}.{name}" for name in ("loss_agg_mode", "kl_loss_type", "clip_ratio_low", "clip_ratio_c")),
        *(f"algorithm.rollout_correction.rollout_is{end}" for end in ("", "_threshold")),
        f"{ROLLOUT}.calculate_log_probs",
    ),
}
_TORCH_OPTIMIZERS = ("AdamW", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
"""Those that take the `eps` which rlrun may pass: verl/workers/config/optimizer.py, build_optimizer."""
_OWN_CODE = ("loop_config_path", "external_lib", "reward_manager.source", "manager_class")
_NEVER_READ = {
    f"{ROLLOUT}.do_sample": "rollout.temperature decides how it samples",
    f"{ROLLOUT}.over_sample_rate": "it finishes every request",
    f"{REF}.fsdp_config.param_offload": "it always offloads the reference model",
    "data.truncation": "rlrun has it leave out the prompts over rollout.max_prompt_tokens",
    "data.return_raw_input_ids": "its agent loop tokenizes the prompts",
}
"""In verl/trainer/ppo/v1 and all that it calls, each of these is at most stored."""
_NOT_READ_BY_V1 = {
    "trainer.balance_batch": "its V1 trainer always balances a batch",
    "algorithm.filter_groups.max_num_gen_batches": "its V1 trainer draws prompts until the batch is full",
    "transfer_queue.enable": "its V1 trainer always uses the queue",
}
_OVERWRITTEN = {
    f"{ACTOR}.fsdp_config.strategy": f"{ACTOR}.strategy",
    f"{ACTOR}.use_remove_padding": f"{MODEL}.use_remove_padding",
}
"""verl/workers/config/actor.py, FSDPActorConfig.__post_init__, and verl/workers/engine_workers.py, init_model."""


def _conflicting(run: Run) -> dict[str, str]:
    names = (name for name in _ALIASES if not (run.backend.entrypoint and _FORKS_MAY_SET.search(name)))
    found, version = {name: _ALIASES[name].split()[0] for name in names} | _CONFLICTING, version_of(run)
    if not run.optim.warmup_steps:  # A share of the steps is all that a run in epochs can give.
        del found[translate.WARMUP_SHARE]
    if translate.native_epochs(run):
        del found[translate.EPOCHS]
    if inference_engine(run) not in ("vllm", "sglang"):
        del found[translate.ENGINE]
    if translate.has_native_turns(run):
        del found[translate.TURNS_SWITCH]
    if run.env.is_portable and version.has("@migrates_reward_keys"):
        found |= dict.fromkeys(("custom_reward_function.path", "custom_reward_function.name"), "env.reward")
    if not (run.installed and is_fork(run)):
        return found
    # In a fork that lacks verl's key, one of that name is the fork's own.
    own = {version.key_name(name): key for name, key in found.items() if not _CHECKOUTS_MAY_SET.search(name)}
    return {name: key for name, key in own.items() if version.keys.has(name)}


def _read_by_forks(run: Run) -> str:
    return _READ_BY_FORKS if run.optim.micro_batch_size else f"{_READ_BY_FORKS}|{translate.MICRO_BATCH}"


def _limits(run: Run) -> Iterator[Limit]:
    """List what keys take. verl's dataclasses check no types, and most names are looked up only when first used."""
    has_own_code = is_fork(run) or "VERL_USE_EXTERNAL_MODULES" in run.variables
    has_own_code = has_own_code or any(name.endswith(_OWN_CODE) for name in run.native_args)
    yield Limit("|".join((translate.ESTIMATOR, translate.LOSS, f"{ACTOR}.loss_agg_mode")), is_open=has_own_code)
    yield Limit(r"trainer\.logger", ("any",), is_open=bool(run.backend.entrypoint))
    if not run.backend.entrypoint:
        yield Limit(f"{_ROLE}.strategy", choices=("fsdp", "fsdp2", "fsdp_turbo", "megatron"), is_open=is_fork(run))
    if not run.backend.entrypoint and version_of(run).has_v1_trainer:
        yield from _V1_LIMITS
        is_torchs = native_keys(run).get(f"{ACTOR}.optim.optimizer_impl", "torch.optim") == "torch.optim"
        if is_torchs and not on_megatron(run):
            yield Limit(f"{ACTOR}.optim.optimizer", choices=_TORCH_OPTIMIZERS)
        if not has_own_code:
            yield from _REGISTERED
    yield from (_COUNTS, _ANY_TYPE)


def _first_check(config: EffectiveConfig, name: str) -> Finding | None:
    value, key = config.user_keys[name], config.managed.key(name)
    if name == config.version.key_name(f"{ACTOR}.strategy") and (value == "megatron") != on_megatron(config.run):
        owner, meant = "backend.engine", "megatron" if value == "megatron" else "fsdp"
    elif name == config.version.key_name("trainer.val_only") and value is True:
        owner, meant = "run.steps", "0"
    else:
        return None
    fix = [removal(key), f"{owner}={meant}"]
    return error("native-key-taken", f"{key} is decided by {owner}.", key, owner, fix=fix)


def _other_reader(run: Run, name: str) -> str | None:
    data_set = native_keys(run).get("data.custom_cls.path")
    return str(data_set) if data_set and name.startswith("data.") else None


def _rules(config: EffectiveConfig) -> Iterator[Rule]:
    run, native = config.run, config.native
    # verl/trainer/ppo/v1/trainer_base.py, _load_checkpoint.
    reason = "it deletes the checkpoint that a run resumes from, which may be its only one"
    yield _conflict(nonempty("trainer.del_local_ckpt_after_load"), reason)
    # https://github.com/verl-project/verl/issues/7493
    shards = f"{ACTOR}.fsdp_config.fsdp_size"
    is_fsdp1 = native.get(f"{ACTOR}.strategy", "fsdp") == "fsdp" and not on_megatron(run)
    if is_fsdp1 and run.training_gpus > 1 and native.count(shards) == 1:
        yield _conflict(shards, "it keeps FSDP 1 from averaging gradients, so each GPU would train a model of its own")
    # verl/utils/config.py, check_mutually_exclusive.
    for name in (
        *(f"{role}.log_prob_micro_batch_size" for role in translate.scoring_roles(run)),
        "critic.ppo_micro_batch_size",
    ):
        if run.optim.micro_batch_size and name in native and f"{name}_per_gpu" in native:
            yield when(name).excludes(f"{name}_per_gpu")
    if version_of(run).has_v1_trainer:
        yield from _v1_conflicts(config)
        if not run.backend.entrypoint:
            yield from _ignored(config)
            yield from _unused(config)


def _conflict(subject: Condition | str, reason: str) -> Rule:
    return when(subject).refused(reason, code="conflict")


def _v1_conflicts(config: EffectiveConfig) -> Iterator[Rule]:
    run, native, rollout = config.run, config.native, config.run.rollout
    if run.algorithm.dynamic_sampling or rollout.asynchronous:
        yield _conflict(among("trainer.use_v1", False), "that trainer neither filters groups nor runs asynchronously")
    if run.algorithm.baseline == "critic":
        yield _conflict(among("critic.enable", False), "the advantages come from the critic")
    elif not (run.backend.entrypoint or run.algorithm.baseline == "native"):
        yield _conflict(nonempty("critic.enable"), "it trains a critic, but the advantages come from the rewards alone")
    # verl/trainer/ppo/v1/trainer_base.py, _save_checkpoint: only Megatron's manager marks such a checkpoint as whole.
    if not on_megatron(run):
        reason = "it keeps FSDP's checkpoints from being marked as whole, so the run could never resume"
        yield _conflict(nonempty(f"{ACTOR}.checkpoint.async_save"), reason)
    if rollout.separate_gpus:  # verl/trainer/ppo/v1/trainer_separate_async.py, __init__.
        reason = "it cannot send weights to separate GPUs"
        yield _conflict(among(f"{ROLLOUT}.checkpoint_engine.backend", "naive"), reason)
        if not native.get("reward.reward_model.enable_resource_pool"):
            reason = "the reward model shares the engines' GPUs, which separate ones never free"
            yield _conflict(nonempty("reward.reward_model.enable"), reason)
    # verl/workers/config/rollout.py, RolloutConfig.__post_init__.
    experts = f"{ROLLOUT}.expert_parallel_size"
    gpus = rollout.engine_gpus * native.count(f"{ROLLOUT}.data_parallel_size", 1)
    if native.count(experts, 1) not in (1, gpus):
        reason = f"it must be 1 or {gpus}, which is rollout.engine_gpus x the engine's data_parallel_size"
        yield _conflict(experts, reason)
    # verl/workers/config/engine.py, McoreEngineConfig.__post_init__.
    for engine in (f"{ACTOR}.megatron", f"{REF}.megatron"):
        yield when(on(f"{engine}.dynamic_context_parallel")).requires(above(f"{engine}.max_seqlen_per_dp_cp_rank", 0))
    # verl/utils/config.py, _validate_router_replay_config: R2 records the routes in the pass that this skips.
    records_routes = among(f"{ACTOR}.megatron.router_replay.mode", "R2")
    yield when(on("algorithm.rollout_correction.bypass_mode")).excludes(records_routes)


def _ignored(config: EffectiveConfig) -> Iterator[Rule]:
    native, algorithm = config.native, config.run.algorithm
    if not translate.has_critic(config.run):
        yield when(any_known(r"critic\.(?!enable$).*")).ignored("the run has no critic")
    reasons = _NEVER_READ | (_NOT_READ_BY_V1 if native.get("trainer.use_v1", True) else {})
    if algorithm.compares_within_groups:
        reasons |= dict.fromkeys(("algorithm.gamma", "algorithm.lam"), "a group's baseline has no discount")
    elif algorithm.baseline == "batch_mean":
        reasons["algorithm.lam"] = "the run has no critic"
    if native.get("data.filter_overlong_prompts") is False:
        del reasons["data.truncation"]
    yield from (when(any_known(name)).ignored(reason) for name, reason in reasons.items() if name in native)
    # verl/workers/engine/fsdp/transformer_impl.py reads `model.lora_*`, and its Megatron twin `model.lora.*`.
    if on_megatron(config.run):
        reason = f"the Megatron engine's adapters are set under {MODEL}.lora"
        yield when(any_known(f"{MODEL}.(lora_alpha|target_modules|exclude_modules)")).ignored(reason)
    else:
        reason = f"the FSDP engine's adapters are set directly under {MODEL}"
        yield when(any_known(rf"{MODEL}\.lora\.(?!merge$).*")).ignored(reason)
    for name, read in _OVERWRITTEN.items():
        if native.get(name) != native.get(read):
            yield when(any_known(name)).ignored(f"it overwrites it with {read}", instead=read)


def _unused(config: EffectiveConfig) -> Iterator[Rule]:
    adapters = (above("model.lora.rank", 0, 32), f"{MODEL}.lora_adapter_path")
    yield when(any_known(rf"{MODEL}\.(lora\.|(target|exclude)_modules).*")).unused_unless(*adapters)
    decays = none_of("optim.schedule", "constant", example="cosine")
    yield when(any_known(r".*\.optim\.(min_lr|num_cycles|lr_decay_steps).*")).unused_unless(decays)
    reference = (above("algorithm.kl_beta", 0, 0.001), above("algorithm.kl_reward_beta", 0))
    yield when(any_known(rf"{REF}\..*")).unused_unless(*reference)
    yield when(any_known(".*log_prob_max_token_len.*")).unused_unless(absent("optim.micro_batch_size"))
    yield when(any_known(r"algorithm\.filter_groups\..*")).unused_unless(on("algorithm.dynamic_sampling"))
    has_own_loop = any("loop" in name for name in config.user_keys_under(f"{ROLLOUT}.agent"))
    if not (has_own_loop or translate.has_native_turns(config.run)):
        tools = any_known(r".*\.multi_turn\.(tool_config|function_tool)_path")
        yield when(tools).unused_unless(above("rollout.max_turns", 1, 4))
    yield when(any_known(f"{ACTOR}.fsdp_config.seed")).unused_unless(on(f"{ACTOR}.fsdp_config.full_determinism"))
    fsdp2 = none_of(f"{ACTOR}.strategy", "fsdp", example="fsdp2")
    yield when(any_known(r".*\.fsdp_config\.offload_policy")).unused_unless(fsdp2)
    manager = none_of("reward.reward_manager.name", "naive", example="dapo")
    yield when(any_known(r"reward\.reward_kwargs\.(overlong|max_resp).*")).unused_unless(manager)
    other = "sglang" if inference_engine(config.run) == "vllm" else "vllm"
    yield when(any_known(rf"{ROLLOUT}\.engine_kwargs\.{other}\..*")).unused_unless(one_of("rollout.engine", other))


def _check_paths(config: EffectiveConfig) -> Iterator[Finding]:
    if config.run.backend.checkout:
        return
    for key, path in env.named_files(config.run).items():
        name = key.removeprefix(config.managed.key(""))
        is_read = config.table.find(name) and not re.fullmatch(config.version.stale_keys, name)
        if is_read and not (config.managed.owner(name) or os.path.isabs(path) or "${" in path):
            message = f"{key} is {path}, but verl starts in the run's folder."
            yield error("bad-value", message, key, fix=[assignment(key, os.path.abspath(path))])


def _check_references(config: EffectiveConfig) -> Iterator[Finding]:
    run = config.run
    values = [(one.keys[0], one.value) for one in (*config.managed.settings.values(), *native_settings(run))]
    for key, value in [("run.root", run.run.root), *values]:
        if "${" in str(value):
            message = (
                f"{key} holds `${{`. verl's parser gets it as it is, but its trainer resolves the config a second "
                "time, and then takes it for a reference to one of verl's keys. Unless it is one, use another name."
            )
            yield warning("resolved-twice", message, key)


SPEC = NativeSpec(
    logging=_LOGGING,
    memory_and_speed=_MEMORY_AND_SPEED,
    conflicting=_conflicting,
    aliases=_ALIASES,
    read_by_forks=_read_by_forks,
    algorithm_keys=_ALGORITHM_KEYS,
    limits=_limits,
    rules=_rules,
    first_check=_first_check,
    extra_checks=(_check_paths, _check_references),
    other_reader=_other_reader,
    checkout_may="look-up",
    is_loosely_typed=True,
)
