"""What SkyRL's native keys demand of one another, and of the Run.

A requirement without a comment is in SkyRL's validator: `validate_cfg` and what it calls in utils/utils.py, or a
`__post_init__` in config/config.py.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rlrun.backends.skyrl import sizes
from rlrun.backends.skyrl.conditions import (
    Condition,
    Config,
    above,
    absent,
    between,
    given,
    none_of,
    off,
    on,
    one_of,
)
from rlrun.backends.skyrl.dialects import ENGINE, dialect_of
from rlrun.backends.skyrl.settings import ALGORITHM, CHAT_TEMPLATE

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


class Requirement(NamedTuple):
    when: tuple[Condition, ...]
    needs: tuple[Condition, ...] = ()

    def then(self, *needs: Condition) -> Requirement:
        return Requirement(self.when, needs)

    def unmet(self, config: Config) -> list[Condition]:
        applies = all(condition.holds(config) for condition in self.when)
        return [need for need in self.needs if applies and not need.holds(config)]


def when(*conditions: Condition) -> Requirement:
    """The first is the native key that a fix would give up."""
    return Requirement(conditions)


def requirements(config: Config) -> list[Requirement]:
    shared = [*_generator(config), *_trainer(config)]
    if dialect_of(config.run).is_legacy:
        return [*shared, *_legacy(config)]
    own = (_replay(), _weight_sync(), _engines(config), _megatron(), _current_trainer(config), _asynchronous(config))
    return [*shared, *(requirement for group in own for requirement in group)]


def _generator(config: Config) -> Iterator[Requirement]:
    # skyrl_gym_generator.py: generate_batched takes one step in the env, and _validate_cfg refuses the others.
    yield when(on(_BATCHED)).then(one_of("rollout.max_turns", 1), absent("generator.chat_template_kwargs.*"))
    yield when(on(_STEP_WISE)).then(off(_BATCHED), absent(CHAT_TEMPLATE), on(_CONVERSATION))
    # Its agent_loop raises if the engine returns log-probabilities beside a custom template.
    no_corrections = one_of("algorithm.tis_cap", None), absent(f"{ALGORITHM}.off_policy_correction.*")
    yield when(given(CHAT_TEMPLATE)).then(*no_corrections, none_of(f"{ALGORITHM}.cispo.cispo_anchor", "rollout"))
    for key in (_LOGPROBS, "generator.eval_sampling_params.logprobs"):
        if config.given(key):
            yield when(given(CHAT_TEMPLATE)).then(absent(key))
    # generators/utils.py, get_custom_chat_template
    templates = one_of(CHAT_TEMPLATE, "qwen3_with_thinking", "qwen3_without_thinking")
    if not config.run.backend.entrypoint and not config.run.backend.checkout:
        yield when(given(CHAT_TEMPLATE), one_of("generator.chat_template.source", "name")).then(templates)
    experts = f"{ENGINE}.expert_parallel_size"
    yield when(above(experts, 1)).then(one_of(experts, config.run.rollout.engine_gpus))


def _trainer(config: Config) -> Iterator[Requirement]:
    packing, gpus = "trainer.remove_microbatch_padding", config.run.training_gpus
    # model_wrapper.py, HFModelWrapper.__init__ and forward
    yield when(off("trainer.flash_attn"), FSDP).then(off(packing))
    yield when(off(packing)).then(one_of("model.parallel.context", 1))
    # fsdp_utils.py, create_device_mesh
    for role in ("policy", "ref"):
        size = f"trainer.{role}.fsdp_config.fsdp_size"
        divides = Condition(size, lambda n: n >= gpus or (n > 0 and gpus % n == 0), f" dividing the {gpus} GPUs")
        yield when(above(size, -1), FSDP).then(divides)


def _legacy(config: Config) -> Iterator[Requirement]:
    run, sglang = config.run, one_of("rollout.engine", "sglang")
    vllm = one_of("rollout.engine", "vllm", None)
    engines = run.generating_gpus // run.rollout.engine_gpus
    urls = Condition(
        "generator.remote_inference_engine_urls", lambda urls: len(urls or ()) == engines, f" of {engines}"
    )
    yield when(off("generator.run_engines_locally")).then(urls, one_of("algorithm.tis_cap", None), absent(_LOGPROBS))
    yield when(off("generator.async_engine"), vllm).then(on(_BATCHED))
    yield when(on("generator.enable_http_endpoint")).then(vllm, on("generator.async_engine"))
    yield when(none_of(_SYNC, "nccl")).then(FSDP)
    yield when(off(_CONVERSATION), sglang).then(vllm)
    for section in ("sampling_params", "eval_sampling_params"):
        for name in ("stop", "min_new_tokens"):
            yield when(none_of(f"generator.{section}.{name}", None), sglang).then(vllm)


def _replay() -> Iterator[Requirement]:
    """Training on the experts, or the candidate tokens, that the sampler used."""
    # The last four are in _validate_cfg of skyrl_gym_generator.py, as is the template's for sample support.
    yield when(on(_ROUTES)).then(
        *(MEGATRON, one_of(f"{ENGINE}.distributed_executor_backend", "mp"), on(f"{POLICY}.moe_enable_routing_replay")),
        *(off(_VISION), off(_STEP_WISE), on(_CONVERSATION), absent(CHAT_TEMPLATE)),
    )
    yield when(on(f"{POLICY}.moe_enable_routing_replay"), MEGATRON).then(on(_ROUTES))
    yield when(on(f"{ALGORITHM}.enable_sample_support_replay")).then(on(_SUPPORT), on(_CONVERSATION))
    yield when(on(_SUPPORT)).then(
        above("generator.sampling_params.top_k", 1),
        one_of("generator.sampling_params.repetition_penalty", 1.0),
        *(absent("generator.sampling_params.additional_kwargs.*"), off(_VISION), absent(CHAT_TEMPLATE)),
    )
    yield when(on("generator.merge_stepwise_output")).then(on(_STEP_WISE))
    # skyrl_vlm_generator.py, _validate_cfg
    yield when(on(_VISION)).then(off(_BATCHED), off(_STEP_WISE), on(_CONVERSATION))


def _weight_sync() -> Iterator[Requirement]:
    nccl, drafter = one_of(_SYNC, "nccl"), f"{ENGINE}.speculative_config"
    yield when(one_of(_SYNC, "delta")).then(NO_LORA, given(f"{ENGINE}.delta_weight_sync.sync_dir"))
    yield when(given(f"{ENGINE}.delta_weight_sync.*")).then(given(f"{ENGINE}.delta_weight_sync.sync_dir"))
    yield when(given(_FP8_SYNC)).then(MEGATRON, nccl)
    yield when(given(_FP8_SYNC), LORA).then(on(_MERGE_LORA))
    for recipe in (f"{POLICY}.fp8_recipe", f"{POLICY}.transformer_config_kwargs.fp8_recipe"):
        yield when(one_of(_FP8_SYNC, "auto")).then(none_of(recipe, "auto"))
    yield when(one_of("trainer.policy.model.lora.sync_mode", "memory")).then(MEGATRON, LORA, off(_MERGE_LORA), nccl)
    yield when(on(f"{ENGINE}.offload_kv_for_weight_sync")).then(SEPARATE, NO_LORA, none_of(_SYNC, "delta"))
    yield when(given(f"{drafter}.*")).then(one_of(f"{drafter}.method", "mtp"))
    yield when(on("trainer.mtp.enabled")).then(none_of(f"{POLICY}.mtp_num_layers", 0))
    for drafts in (on("trainer.mtp.enabled"), given(f"{drafter}.*")):
        yield when(drafts).then(MEGATRON, none_of(_SYNC, "sharded_rdt"), absent(_FP8_SYNC))
        yield when(drafts, LORA).then(on(_MERGE_LORA))


def _engines(config: Config) -> Iterator[Requirement]:
    run, proxy, servers = config.run, f"{ENGINE}.external_proxy_url", f"{ENGINE}.external_server_urls"
    for address in (proxy, servers):
        yield when(none_of(address, None)).then(SEPARATE)
    yield when(off(f"{ENGINE}.run_engines_locally"), absent(proxy)).then(given(servers))
    in_one_node = between("rollout.engine_gpus", 1, sizes.placement(run).gpus_per_node)
    colocated = one_of("rollout.separate_gpus", 0)
    yield when(one_of(f"{ENGINE}.distributed_executor_backend", "mp"), colocated).then(in_one_node)

    split, shared = on(f"{ENGINE}.enable_pd"), f"{ENGINE}.engine_init_kwargs"
    roles = [f"{ENGINE}.{role}_init_kwargs" for role in ("prefill", "decode")]
    connectors = [given(f"{section}.kv_transfer_config.kv_connector") for section in roles]
    engines = run.generating_gpus // run.rollout.engine_gpus
    yield when(split).then(between(f"{ENGINE}.num_prefill", 1, engines - 1))
    for section in roles:
        yield when(given(f"{section}.*")).then(split, absent(f"{shared}.*"), *connectors)
    # inference_servers/utils.py, get_pd_cli_args
    yield when(split, absent(f"{roles[0]}.*")).then(given(f"{shared}.kv_transfer_config.kv_connector"))

    rope = f"{shared}.hf_overrides.rope_parameters.*"
    is_megatron = run.training_engine == "megatron"
    trained = f"{POLICY}.transformer_config_kwargs" if is_megatron else "trainer.policy.model_config_kwargs"
    same = Condition(f"{trained}.rope_parameters.*", config[rope].__eq__, " the same")
    yield when(given(rope)).then(same)


def _megatron() -> Iterator[Requirement]:
    for section in (POLICY, "trainer.ref.megatron_config"):
        inner = f"{section}.transformer_config_kwargs"
        yield when(on(f"{section}.moe_enable_routing_replay"), MEGATRON).then(
            off(f"{inner}.moe_router_fusion"), one_of(f"{inner}.virtual_pipeline_model_parallel_size", None, 1)
        )
        for stored in (on(f"{section}.fp8_param"), on(f"{inner}.fp8_param")):
            gathered = [on(f"{POLICY}.ddp_config.fp8_param_gather")] if section == POLICY else []
            recipes = (none_of(f"{place}.fp8_recipe", "mxfp8") for place in (section, inner))
            yield when(stored, MEGATRON).then(*gathered, *recipes)
    yield when(on("trainer.fused_lm_head_logprob")).then(MEGATRON)
    yield when(on(f"{POLICY}.lora_config.experts_shared_outer_loras"), LORA).then(
        one_of(f"{POLICY}.lora_config.lora_type", "lora")
    )
    yield when(on("trainer.policy.model.fake_int4_qat.enabled")).then(MEGATRON, LORA, off(_MERGE_LORA))
    for role in ("ref", "critic"):
        model = f"trainer.{role}.model"
        yield when(on(f"{model}.fake_int4_qat.enabled")).then(above(f"{model}.lora.rank", 0))


def _current_trainer(config: Config) -> Iterator[Requirement]:
    workers = above("data.dataloader.num_workers", 0, 8)
    yield when(on("data.dataloader.persistent_workers"), one_of(workers.key, 0)).then(workers)
    reference = [on("trainer.ref.language_model_only")] if config.run.algorithm.uses_reference else []
    yield when(on("trainer.policy.language_model_only")).then(on(f"{ENGINE}.language_model_only"), *reference)

    profiler = "trainer.policy.torch_profiler_config"
    profiling = on(f"{profiler}.enable")
    local = Condition(f"{profiler}.save_path", lambda path: bool(path) and "://" not in path, " set to a local folder")
    yield when(profiling).then(local, none_of(f"{profiler}.ranks", []))
    yield when(one_of(f"{profiler}.export_type", "stacks"), profiling).then(on(f"{profiler}.with_stack"))
    for shared in (one_of("rollout.separate_gpus", 0), on("trainer.placement.colocate_policy_ref")):
        yield when(profiling, FSDP, shared).then(on("optim.offload"))


def _asynchronous(config: Config) -> Iterator[Requirement]:
    """fully_async_trainer.py, FullyAsyncRayPPOTrainer.__init__, which only an entry point of the user's builds."""
    if not config.run.backend.entrypoint:
        return
    prompts, staleness = config.run.algorithm.prompts_per_step, config["trainer.fully_async.max_staleness_steps"] or 0
    yield when(ASYNC).then(
        *(one_of("algorithm.minibatches", 1), off("algorithm.dynamic_sampling"), SEPARATE, off(_BATCHED)),
        *(one_of("algorithm.policy_loss", "cispo"), one_of(f"{ALGORITHM}.cispo.cispo_anchor", "rollout")),
        between("trainer.fully_async.num_parallel_generation_workers", prompts, prompts * (staleness + 1)),
    )
    yield when(on("trainer.fully_async.sample_full_batch"), ASYNC).then(on(f"{ALGORITHM}.zero_variance_filter"))
