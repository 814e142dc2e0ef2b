"""SkyRL's own keys: which the Run decides, what they take, and what they demand of one another.

A rule without a source is in SkyRL's validator: `validate_cfg` and what it calls in utils/utils.py, or a
`__post_init__` in config/config.py.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from rlrun.backends.native.check import Limit, NativeSpec
from rlrun.backends.native.conditions import (
    Condition,
    EffectiveConfig,
    above,
    absent,
    among,
    any_changed,
    between,
    none_of,
    nonempty,
    off,
    on,
    one_of,
)
from rlrun.backends.native.rules import Rule, replace_key, when
from rlrun.backends.skyrl import translate
from rlrun.backends.skyrl.translate import ESTIMATOR, KL_TYPE, LOSS, REDUCTION
from rlrun.backends.skyrl.versions import ALGORITHM, CHAT_TEMPLATE, ENGINE, MEGATRON_OPTIMIZER, version_of
from rlrun.config.schema import Run
from rlrun.findings import Finding

_LOGGING = re.compile(
    r"trainer\.(logger|project_name|run_name|tags|hf_save_interval|enable_ray_gpu_monitor|dump_\w+|num_logger_\w+"
    r"|(print|log)_example_interval|.*\.record_memory|.*\.torch_profiler_config\..+)"
    r"|generator\.inference_engine\.enable_ray_prometheus_stats"
)
_MEMORY_AND_SPEED = re.compile(
    r"data\.dataloader\..+|environment\.skyrl_gym\.max_env_workers"
    r"|trainer\.(eval_batch_size|micro_forward_batch_size_per_gpu|flash_attn|remove_microbatch_padding"
    r"|use_sample_packing|use_expandable_segments|gradient_checkpointing_use_reentrant|logprobs_chunk_size"
    r"|placement\.colocate_policy_ref)"
    r"|trainer\..+\.(cpu_offload|offload_after_step|reshard_after_forward|fsdp_size|use_torch_compile"
    r"|empty_cuda_cache|overlap_\w+|recompute_(granularity|method|modules|num_layers))"
    r"|generator\.(inference_engine\.)?(batched|async_engine|run_engines_locally|weight_sync_backend|enforce_eager"
    r"|enable_prefix_caching|enable_chunked_prefill|max_num_seqs|max_num_batched_tokens|distributed_executor_backend)"
)
_CONFLICTING = {
    f"{ALGORITHM}.temperature": "rollout.temperature",
    f"{ALGORITHM}.use_abs_kl": "algorithm.kl_estimator",
    f"{ALGORITHM}.use_kl_estimator_k3": "algorithm.kl_estimator",
    f"{ENGINE}.pipeline_parallel_size": "rollout.engine_gpus",
    f"{ENGINE}.data_parallel_size": "rollout.engine_gpus",
    "generator.inference_engine_pipeline_parallel_size": "rollout.engine_gpus",
    "generator.inference_engine_data_parallel_size": "rollout.engine_gpus",
    **{
        f"{section}.engine_init_kwargs.{name}": key
        for section in (ENGINE, "generator")
        for name, key in (
            ("tensor_parallel_size", "rollout.engine_gpus"),
            ("gpu_memory_utilization", "rollout.engine_memory_fraction"),
        )
    },
    f"{MEGATRON_OPTIMIZER}.lr": "optim.lr",
    f"{MEGATRON_OPTIMIZER}.clip_grad": "optim.grad_clip",
    f"{MEGATRON_OPTIMIZER}.weight_decay": "optim.weight_decay",
    "trainer.override_entrypoint": "backend.entrypoint",
    "trainer.resume_path": "model.path",
}
_READ_BY_FORKS = (
    rf"{ALGORITHM}\.(kl_loss_coef|kl_estimator_type|entropy_loss_coef|clip_ratio_c|grpo_norm_by_std|max_seq_len"
    r"|(cispo\.cispo_)?eps_clip_(low|high))"
)
# Where SkyRL reads more, or less, than its declaration or its default shows.
_TYPES = {
    "target_modules|exclude_modules": ("str", "list[str]"),
    "reshard_after_forward": ("bool", "int"),
    "stop": ("list[str]",),
    "logprobs": ("int",),
    "name_or_path": ("str",),
}
_DTYPES = ("bf16", "bfloat16", "fp16", "float16", "fp32", "float32")
# Each pattern matches the end of a key. Those without a comment are in SkyRL's validator, or in its config classes.
_CHOICES: Mapping[str, tuple[str, ...]] = {
    "trainer.logger": ("console", "wandb", "tensorboard", "mlflow", "swanlab"),  # tracking.py, Tracking.__init__
    "kl_ctrl.type": ("fixed", "adaptive"),  # ppo_utils.py, get_kl_controller
    "chat_template.source": ("name", "file"),  # generators/utils.py, get_custom_chat_template
    r"mixed_precision.\w+": _DTYPES,  # fsdp_utils.py, PrecisionType.to_dtype
    "sequence_parallel_backend": ("ulysses",),
    "sequence_mask_metric": ("product", "geometric"),
    "cispo_anchor": ("old", "rollout"),
    "dppo_type": ("binary_tv", "binary_kl"),
    "fused_lm_head_logprob_backend": ("torch", "triton"),
    "distributed_executor_backend": ("ray", "mp"),
    "fp8_weight_sync_mode": ("blockwise", "mxfp8", "auto"),
    "speculative_config.method": ("mtp",),
    "lora.sync_mode": ("disk", "memory"),
    "torch_profiler_config.activities": ("cpu", "cuda"),
    "torch_profiler_config.export_type": ("chrome_trace", "stacks"),
}
_RANGES: Mapping[str, tuple[float, float]] = {
    r"\w+_parallel_size|\w+_batch_size(_per_gpu)?|max_num_seqs|max_num_batched_tokens|max_loras": (1, math.inf),
    "logprobs_chunk_size|vocab_entropy_chunk_memory_mb|save_every_n_ranks|num_speculative_tokens": (1, math.inf),
    "kl_ctrl.horizon|torch_profiler_config.active": (1, math.inf),
    "num_workers|max_env_workers|vocab_entropy_chunk_size|max_staleness_steps": (0, math.inf),
    "torch_profiler_config.(skip_first|wait|warmup|repeat)": (0, math.inf),
    "lora.dropout|min_p": (0, 1),  # torch's Dropout, and vLLM's SamplingParams
    "top_k": (-1, math.inf),  # vLLM's SamplingParams
}
# What is inside a mapping that SkyRL hands on belongs to another library.
_ENDS_WITH = r"(?!.*_kwargs\.)(.*\.)?({})"
_LIMITS = (
    *(Limit(_ENDS_WITH.format(end), types) for end, types in _TYPES.items()),
    *(Limit(_ENDS_WITH.format(end), choices=choices, may_be_empty=False) for end, choices in _CHOICES.items()),
    *(Limit(_ENDS_WITH.format(end), bounds=bounds) for end, bounds in _RANGES.items()),
)
_SAMPLING = r"(generator\.(?:eval_)?sampling_params)"
# engine_utils.py, get_vllm_sampling_params, sets these and lets no additional key replace them.
_SET_FOR_VLLM = "temperature|top_p|top_k|min_p|logprobs|stop"
_FIXED_FOR_VLLM = "min_tokens|max_tokens|skip_special_tokens|include_stop_str_in_output"

FSDP, MEGATRON = one_of("backend.engine", "fsdp"), one_of("backend.engine", "megatron")
LORA, NO_LORA = above("model.lora.rank", 0, 32), one_of("model.lora.rank", 0)
SEPARATE = above("rollout.separate_gpus", 0)
ASYNC = on("trainer.fully_async.enabled")
POLICY = "trainer.policy.megatron_config"

_BATCHED = "generator.batched"
_CONVERSATION = "generator.use_conversation_multi_turn"
_STEP_WISE = "generator.step_wise_trajectories"
_VISION = "generator.vision_language_generator"
_LOGPROBS = "generator.sampling_params.logprobs"
_SYNC = f"{ENGINE}.weight_sync_backend"
_ROUTES = f"{ENGINE}.enable_return_routed_experts"
_SUPPORT = f"{ENGINE}.enable_return_sample_support_set"
_FP8_SYNC = f"{ENGINE}.fp8_weight_sync_mode"
_MERGE_LORA = f"{POLICY}.lora_config.merge_lora"

_NO_TIS = one_of("algorithm.tis_cap", None)
_KL_IN_REWARD = above("algorithm.kl_reward_beta", 0, 0.001)
_OF_A_CRITIC = (
    r"trainer\.(critic\.(?!model\.path$).+|critic_mini_batch_size|placement\.critic_.+)"
    rf"|{ALGORITHM}\.(lambd|value_clip|value_head_prefix)"
)
_OF_ASYNCHRONOUS_TRAINING = (
    r"trainer\.fully_async\.(max_staleness_steps|num_parallel_generation_workers|sample_full_batch)"
)
# Each pattern, with the conditions of which one must hold.
_READ_ONLY_IF: Mapping[str, tuple[Condition, ...]] = {
    r"trainer\.(ref\..+|update_ref_every_epoch)": (above("algorithm.kl_beta", 0, 0.001), _KL_IN_REWARD),
    r"trainer\.(?!critic)\w+\.megatron_config\..+": (MEGATRON,),
    r"trainer\.(?!critic)\w+\.fsdp_config\..+": (FSDP,),
    r"trainer\.policy\.model\.lora\..+": (LORA,),
    rf"{ALGORITHM}\.kl_ctrl\..+": (_KL_IN_REWARD,),
    rf"{ALGORITHM}\.kl_ctrl\.(kl_target|horizon)": (one_of(f"{ALGORITHM}.kl_ctrl.type", "adaptive"),),
    rf"{ALGORITHM}\.gamma": (
        one_of("algorithm.baseline", "critic", "batch_mean", "native"),
        nonempty("backend.entrypoint"),
    ),
    rf"{ALGORITHM}\.cispo\..+": (one_of("algorithm.policy_loss", "cispo"), one_of("algorithm.policy_loss", "native")),
    rf"{ALGORITHM}\.dynamic_sampling\.min_replace_ratio": (among(f"{ALGORITHM}.dynamic_sampling.type", "replace"),),
    **{
        rf"{ALGORITHM}\.{loss}\..+": (among(LOSS, loss), nonempty("backend.entrypoint"))
        for loss in ("sapo", "dppo", "clip_cov", "kl_cov")
    },
    rf"{ALGORITHM}\.dynamic_sampling\.max_sample_batches": (
        on("algorithm.dynamic_sampling"),
        nonempty(f"{ALGORITHM}.dynamic_sampling.type"),
    ),
    r"generator\.eval_sampling_params\..+": (above("run.eval_every", 0, 10), one_of("run.steps", 0)),
    # trainer.py, postprocess_generator_output, filters only where each sample has one number for a reward.
    rf"{ALGORITHM}\.zero_variance_filter": (on("generator.batched"), nonempty(CHAT_TEMPLATE), ASYNC),
    # skyrl_gym_generator.py, generate_batched, returns before it is applied.
    r"generator\.zero_reward_on_non_stop": (off("generator.batched"),),
}
_SHARED_RULES: Sequence[Rule] = (
    when(any_changed(_OF_A_CRITIC), none_of("algorithm.baseline", "critic", "native")).ignored("the run has no critic"),
    when(any_changed(_OF_ASYNCHRONOUS_TRAINING)).ignored("it is for the asynchronous trainer"),
    when(any_changed(rf"{_SAMPLING}\.additional_kwargs\.({_FIXED_FOR_VLLM}|{_SET_FOR_VLLM})")).ignored(
        "it sets that for vLLM itself", instead=r"\1.\2", level="error"
    ),
    *(when(any_changed(pattern)).unused_unless(*switches) for pattern, switches in _READ_ONLY_IF.items()),
    when(any_changed(f"{ENGINE}.enable_chunked_prefill")).ignored(
        "it is not handed to vLLM", instead=f"{ENGINE}.engine_init_kwargs.enable_chunked_prefill"
    ),
)


def _limits(run: Run) -> Iterator[Limit]:
    """List what keys take. SkyRL's parser checks no value, so most wrong ones fail only in a worker."""
    version = version_of(run)
    yield Limit(_LOGPROBS, ("int",), bounds=(0, version.sampled_logprobs))
    if version.has("@several_loggers"):
        yield Limit("trainer.logger", ("any",), _CHOICES["trainer.logger"], may_be_empty=False)
    if version.has_inference_servers:  # weight_sync/__init__.py, get_transfer_strategy, takes any other word for nccl.
        yield Limit(_SYNC, choices=("nccl", "delta", "sharded_rdt"), may_be_empty=False)
    if run.backend.entrypoint or run.backend.checkout:  # Either may register more.
        yield Limit(f"{ESTIMATOR}|{LOSS}|{REDUCTION}", is_open=True)
    yield from _LIMITS


def _check_flat_key(config: EffectiveConfig, name: str) -> Finding | None:
    """Refuse a key of skyrl-train's that makes the parser start from its YAML file, also under another entry point."""
    newer = version_of(config.run).newer_name(name)
    if newer is None or not newer.startswith(ENGINE):
        return None
    message = f"Given {config.managed.key(name)}, {config.table.title} ignores the keys under {ENGINE}."
    return replace_key("error", "moved-key", message, name, newer, config)


def _rules(config: EffectiveConfig) -> Iterator[Rule]:
    if not config.user_keys:
        return
    yield from _SHARED_RULES
    yield from _generator(config)
    yield from _trainer(config)
    if not version_of(config.run).has_inference_servers:
        yield from _actor_engines(config)
        return
    yield from _SERVER_RULES
    yield from _engines(config)
    yield from _loaders_and_profiler(config)
    yield from _asynchronous(config)


def _generator(config: EffectiveConfig) -> Iterator[Rule]:
    # skyrl_gym_generator.py: generate_batched takes one step in the env, and _validate_cfg refuses the others.
    one_turn = [] if config.run.backend.entrypoint else [one_of("rollout.max_turns", 1)]  # It may have its own.
    yield when(on(_BATCHED)).requires(*one_turn, absent("generator.chat_template_kwargs.*"))
    yield when(on(_STEP_WISE)).requires(off(_BATCHED), absent(CHAT_TEMPLATE), on(_CONVERSATION))
    # Its agent_loop raises if the engine returns log-probabilities beside a custom template.
    no_corrections = _NO_TIS, absent(f"{ALGORITHM}.off_policy_correction.*")
    yield when(nonempty(CHAT_TEMPLATE)).requires(*no_corrections, none_of(f"{ALGORITHM}.cispo.cispo_anchor", "rollout"))
    for key in (_LOGPROBS, "generator.eval_sampling_params.logprobs"):
        if config.user_keys_under(key):
            yield when(nonempty(CHAT_TEMPLATE)).requires(absent(key))
    # generators/utils.py, get_custom_chat_template
    templates = one_of(CHAT_TEMPLATE, "qwen3_with_thinking", "qwen3_without_thinking")
    if not config.run.backend.entrypoint and not config.run.backend.checkout:
        yield when(nonempty(CHAT_TEMPLATE), one_of("generator.chat_template.source", "name")).requires(templates)
    experts = f"{ENGINE}.expert_parallel_size"
    yield when(above(experts, 1)).requires(one_of(experts, config.run.rollout.engine_gpus))


def _trainer(config: EffectiveConfig) -> Iterator[Rule]:
    packing, gpus = "trainer.remove_microbatch_padding", config.run.training_gpus
    apart = translate.own_gpus(config.run)
    # model_wrapper.py, HFModelWrapper.__init__ and forward
    yield when(off("trainer.flash_attn"), FSDP).requires(off(packing))
    yield when(off(packing)).requires(one_of("model.parallel.context", 1))
    # fsdp_utils.py, create_device_mesh
    for role in ("policy", "ref", "critic"):
        size = f"trainer.{role}.fsdp_config.fsdp_size"
        yield when(above(size, -1), FSDP).requires(_dividing(size, apart[role].gpus if role in apart else gpus))


def _dividing(key: str, gpus: int) -> Condition:
    return Condition(key, lambda n: n >= gpus or (n > 0 and gpus % n == 0), f" dividing the {gpus} GPUs")


def _actor_engines(config: EffectiveConfig) -> Iterator[Rule]:
    run, sglang = config.run, one_of("rollout.engine", "sglang")
    vllm = one_of("rollout.engine", "vllm", None)
    engines = run.generating_gpus // run.rollout.engine_gpus
    remote = f"{ENGINE}.remote_urls"
    urls = Condition(remote, lambda urls: isinstance(urls, list) and len(urls) == engines, f" with {engines} items")
    yield when(any_changed(rf"{_SAMPLING}\.({_FIXED_FOR_VLLM})")).ignored("it sets that for vLLM itself", level="error")
    yield when(off(f"{ENGINE}.run_engines_locally")).requires(urls, _NO_TIS, absent(_LOGPROBS))
    yield when(off(f"{ENGINE}.async_engine"), vllm).requires(on(_BATCHED))
    yield when(on(f"{ENGINE}.enable_http_endpoint")).requires(vllm, on(f"{ENGINE}.async_engine"))
    yield when(none_of(_SYNC, "nccl")).requires(FSDP)
    yield when(off(_CONVERSATION), sglang).requires(vllm)
    for section in ("sampling_params", "eval_sampling_params"):
        for name in ("stop", "min_new_tokens"):
            yield when(none_of(f"generator.{section}.{name}", None), sglang).requires(vllm)


def _replay() -> Iterator[Rule]:
    """List the rules of training on the experts, or the candidate tokens, that the sampler used."""
    # The last four are in _validate_cfg of skyrl_gym_generator.py, as is the template's for sample support.
    yield when(on(_ROUTES)).requires(
        *(MEGATRON, one_of(f"{ENGINE}.distributed_executor_backend", "mp"), on(f"{POLICY}.moe_enable_routing_replay")),
        *(off(_VISION), off(_STEP_WISE), on(_CONVERSATION), absent(CHAT_TEMPLATE)),
    )
    yield when(on(f"{POLICY}.moe_enable_routing_replay"), MEGATRON).requires(on(_ROUTES))
    yield when(on(f"{ALGORITHM}.enable_sample_support_replay")).requires(on(_SUPPORT), on(_CONVERSATION))
    yield when(on(_SUPPORT)).requires(
        above("generator.sampling_params.top_k", 1),
        one_of("generator.sampling_params.repetition_penalty", 1.0),
        *(absent("generator.sampling_params.additional_kwargs.*"), off(_VISION), absent(CHAT_TEMPLATE)),
    )
    yield when(on("generator.merge_stepwise_output")).requires(on(_STEP_WISE))
    # skyrl_vlm_generator.py, _validate_cfg
    yield when(on(_VISION)).requires(off(_BATCHED), off(_STEP_WISE), on(_CONVERSATION))


def _weight_sync() -> Iterator[Rule]:
    nccl, drafter = one_of(_SYNC, "nccl"), f"{ENGINE}.speculative_config"
    yield when(one_of(_SYNC, "delta")).requires(NO_LORA, nonempty(f"{ENGINE}.delta_weight_sync.sync_dir"))
    yield when(nonempty(f"{ENGINE}.delta_weight_sync.*")).requires(nonempty(f"{ENGINE}.delta_weight_sync.sync_dir"))
    yield when(nonempty(_FP8_SYNC)).requires(MEGATRON, nccl)
    yield when(nonempty(_FP8_SYNC), LORA).requires(on(_MERGE_LORA))
    for recipe in (f"{POLICY}.fp8_recipe", f"{POLICY}.transformer_config_kwargs.fp8_recipe"):
        yield when(one_of(_FP8_SYNC, "auto")).requires(none_of(recipe, "auto"))
    yield when(one_of("trainer.policy.model.lora.sync_mode", "memory")).requires(MEGATRON, LORA, off(_MERGE_LORA), nccl)
    yield when(on(f"{ENGINE}.offload_kv_for_weight_sync")).requires(SEPARATE, NO_LORA, none_of(_SYNC, "delta"))
    yield when(nonempty(f"{drafter}.*")).requires(one_of(f"{drafter}.method", "mtp"))
    yield when(on("trainer.mtp.enabled")).requires(none_of(f"{POLICY}.mtp_num_layers", 0))
    for drafts in (on("trainer.mtp.enabled"), nonempty(f"{drafter}.*")):
        yield when(drafts).requires(MEGATRON, none_of(_SYNC, "sharded_rdt"), absent(_FP8_SYNC))
        yield when(drafts, LORA).requires(on(_MERGE_LORA))


def _engines(config: EffectiveConfig) -> Iterator[Rule]:
    run, proxy, servers = config.run, f"{ENGINE}.external_proxy_url", f"{ENGINE}.external_server_urls"
    for address in (proxy, servers):
        yield when(none_of(address, None)).requires(SEPARATE)
    yield when(off(f"{ENGINE}.run_engines_locally"), absent(proxy)).requires(nonempty(servers))
    in_one_node = between("rollout.engine_gpus", 1, translate.placement(run).gpus_per_node)
    colocated = one_of("rollout.separate_gpus", 0)
    yield when(one_of(f"{ENGINE}.distributed_executor_backend", "mp"), colocated).requires(in_one_node)

    split, shared = on(f"{ENGINE}.enable_pd"), f"{ENGINE}.engine_init_kwargs"
    roles = [f"{ENGINE}.{role}_init_kwargs" for role in ("prefill", "decode")]
    connectors = [nonempty(f"{section}.kv_transfer_config.kv_connector") for section in roles]
    engines = run.generating_gpus // run.rollout.engine_gpus
    yield when(split).requires(between(f"{ENGINE}.num_prefill", 1, engines - 1))
    for section in roles:
        yield when(nonempty(f"{section}.*")).requires(split, absent(f"{shared}.*"), *connectors)
    # inference_servers/utils.py, get_pd_cli_args
    yield when(split, absent(f"{roles[0]}.*")).requires(nonempty(f"{shared}.kv_transfer_config.kv_connector"))

    rope = f"{shared}.hf_overrides.rope_parameters.*"
    is_megatron = run.training_engine == "megatron"
    trained = f"{POLICY}.transformer_config_kwargs" if is_megatron else "trainer.policy.model_config_kwargs"
    same = Condition(f"{trained}.rope_parameters.*", config[rope].__eq__, " the same")
    yield when(nonempty(rope)).requires(same)


def _megatron() -> Iterator[Rule]:
    for section in (POLICY, "trainer.ref.megatron_config"):
        inner = f"{section}.transformer_config_kwargs"
        yield when(on(f"{section}.moe_enable_routing_replay"), MEGATRON).requires(
            off(f"{inner}.moe_router_fusion"), one_of(f"{inner}.virtual_pipeline_model_parallel_size", None, 1)
        )
        for stored in (on(f"{section}.fp8_param"), on(f"{inner}.fp8_param")):
            gathered = [on(f"{POLICY}.ddp_config.fp8_param_gather")] if section == POLICY else []
            recipes = (none_of(f"{place}.fp8_recipe", "mxfp8") for place in (section, inner))
            yield when(stored, MEGATRON).requires(*gathered, *recipes)
    yield when(on("trainer.fused_lm_head_logprob")).requires(MEGATRON)
    yield when(on(f"{POLICY}.lora_config.experts_shared_outer_loras"), LORA).requires(
        one_of(f"{POLICY}.lora_config.lora_type", "lora")
    )
    yield when(on("trainer.policy.model.fake_int4_qat.enabled")).requires(MEGATRON, LORA, off(_MERGE_LORA))
    for role in ("ref", "critic"):
        model = f"trainer.{role}.model"
        yield when(on(f"{model}.fake_int4_qat.enabled")).requires(above(f"{model}.lora.rank", 0))


def _loaders_and_profiler(config: EffectiveConfig) -> Iterator[Rule]:
    workers = above("data.dataloader.num_workers", 0, 8)
    yield when(on("data.dataloader.persistent_workers"), one_of(workers.key, 0)).requires(workers)
    reference = [on("trainer.ref.language_model_only")] if config.run.algorithm.uses_reference else []
    yield when(on("trainer.policy.language_model_only")).requires(on(f"{ENGINE}.language_model_only"), *reference)

    profiler = "trainer.policy.torch_profiler_config"
    profiling = on(f"{profiler}.enable")
    local = Condition(f"{profiler}.save_path", lambda path: bool(path) and "://" not in str(path), " on a local disk")
    yield when(profiling).requires(local, none_of(f"{profiler}.ranks", []))
    yield when(one_of(f"{profiler}.export_type", "stacks"), profiling).requires(on(f"{profiler}.with_stack"))
    for shared in (one_of("rollout.separate_gpus", 0), on("trainer.placement.colocate_policy_ref")):
        yield when(profiling, FSDP, shared).requires(on("optim.offload"))


def _asynchronous(config: EffectiveConfig) -> Iterator[Rule]:
    # fully_async_trainer.py, FullyAsyncRayPPOTrainer.__init__, which only an entry point of the user's builds.
    if not config.run.backend.entrypoint:
        return
    prompts = config.run.algorithm.prompts_per_step
    staleness = config["trainer.fully_async.max_staleness_steps"]
    most_workers = prompts * (staleness + 1) if isinstance(staleness, int) else prompts
    to_sampler = one_of("algorithm.policy_loss", "cispo"), one_of(f"{ALGORITHM}.cispo.cispo_anchor", "rollout")
    yield when(ASYNC).requires(
        *(one_of("algorithm.minibatches", 1), off("algorithm.dynamic_sampling"), SEPARATE, off(_BATCHED)),
        *([] if config.run.algorithm.policy_loss == "native" else to_sampler),
        between("trainer.fully_async.num_parallel_generation_workers", prompts, most_workers),
    )
    yield when(on("trainer.fully_async.sample_full_batch"), ASYNC).requires(on(f"{ALGORITHM}.zero_variance_filter"))


_SERVER_RULES: Sequence[Rule] = (
    when(any_changed(rf"{_SAMPLING}\.repetition_penalty")).ignored(
        "it is not handed to vLLM", instead=r"\1.additional_kwargs.repetition_penalty", level="error"
    ),
    when(any_changed(f"{ENGINE}.vllm_v1_disable_multiproc")).ignored(),
    when(any_changed(ASYNC.key)).ignored(
        "main_base stays synchronous; it takes a backend.entrypoint that builds FullyAsyncRayPPOTrainer", level="error"
    ),
    when(on(_STEP_WISE)).excludes(among(ESTIMATOR, "gae", "reinforce++"), among(REDUCTION, "token_mean_legacy")),
    when(among(LOSS, "clip_cov", "kl_cov")).requires(_NO_TIS),
    when(among(REDUCTION, "seq_mean_token_sum_norm")).requires(
        nonempty(f"{ALGORITHM}.max_seq_len"), fix=["algorithm.loss_aggregation=constant", "algorithm.loss_divisor=1024"]
    ),
    *_replay(),
    *_weight_sync(),
    *_megatron(),
)

SPEC = NativeSpec(
    logging=_LOGGING,
    memory_and_speed=_MEMORY_AND_SPEED,
    conflicting=lambda run: _CONFLICTING,
    algorithm_keys={
        "algorithm.baseline": (ESTIMATOR, KL_TYPE, f"{ALGORITHM}.dynamic_sampling.type"),
        "algorithm.policy_loss": (LOSS, KL_TYPE, REDUCTION),
    },
    read_by_forks=lambda run: _READ_BY_FORKS,
    limits=_limits,
    rules=_rules,
    first_check=_check_flat_key,
    checkout_may="declare",
    rules_skip_refused=True,
)
