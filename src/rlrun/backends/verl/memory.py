"""What verl does with memory, as read in its source."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Facts
from rlrun.backends.verl import translate
from rlrun.backends.verl.lengths import lengths
from rlrun.backends.verl.versions import inference_engine, native_keys, on_megatron, version_of
from rlrun.config.schema import Run
from rlrun.memory import engines
from rlrun.memory.usage import BF16, FP32, Critic, Engine, Parallelism, Pass, Remedy, Usage, held, unpadded_tokens

USUAL_FRACTION = 0.5
_WORKERS = "actor_rollout_ref"


def usage(run: Run, facts: Facts) -> Usage | None:
    common, limits = Parallelism.of(run), lengths(run)
    if common is None or limits is None:
        return None
    is_megatron, budget = on_megatron(run), translate.token_budget(run)
    keys, has_servers = native_keys(run), version_of(run).has_agent_loop
    section = "actor.megatron" if is_megatron else "actor.fsdp_config"

    def native(name: str, default: object = None) -> object:
        return keys.get(f"{_WORKERS}.{name}", default)

    parks_weights = native(f"{section}.param_offload")
    # BaseEngineCtx._context_switch: both offloads end when an update starts, so neither lowers its peak.
    parked = held(weights=parks_weights, gradients=parks_weights, optimizer=run.optim.offload)
    # With LoRA the reference is the policy without its adapters.
    has_reference = translate.has_reference(run) and not run.model.lora.rank
    if is_megatron:
        state = engines.megatron(
            has_reference=has_reference,
            offloads_optimizer=bool(native("actor.optim.override_optimizer_config.optimizer_cpu_offload")),
            shards_optimizer=bool(native(f"{section}.use_distributed_optimizer", True)),
        )
        if not native("ref.megatron.param_offload", parks_weights):
            state = replace(state, offloaded=state.offloaded - {"reference"})
        logit_bytes = engines.split_logit_bytes(run)
    else:
        state = engines.fsdp(
            has_reference=has_reference,
            offloads_all=bool(native(f"{section}.offload_policy")) and native("actor.strategy") == "fsdp2",
            shards=keys.count(f"{_WORKERS}.{section}.fsdp_size") or None,
            weight_bytes=BF16 if native(f"{section}.model_dtype") in ("bf16", "bfloat16") else FP32,
        )
        logit_bytes = engines.whole_logit_bytes(run)
    tokens = unpadded_tokens(run, common, limits.total, budget and budget * run.model.parallel.context)
    is_vllm = inference_engine(run) == "vllm"
    engine = Engine(
        gpus=run.rollout.engine_gpus,
        fraction=run.rollout.engine_memory_fraction or USUAL_FRACTION,
        stays=native("rollout.free_cache_engine") is False and has_servers,
        sleeps_on_host=bool(run.model.lora.rank) or not has_servers,
        window_tokens=(keys.count(f"{_WORKERS}.rollout.max_model_len") or None) if is_vllm else None,
    )
    remedies: tuple[Remedy, ...] = (((keys.key(f"{_WORKERS}.{section}.param_offload"), True),),)
    return Usage(
        layout=common,
        state=replace(state, parked=parked),
        largest_pass=Pass(*tokens, 0 if native("model.use_fused_kernels") else logit_bytes, is_fused=is_megatron),
        engine=engine,
        sample_tokens=limits.total,
        expert_tensor=keys.count(f"{_WORKERS}.{section}.expert_tensor_parallel_size") or None,
        remedies=remedies,
        critic=_critic(run) if translate.has_critic(run) else None,
    )


def _critic(run: Run) -> Critic:
    keys = native_keys(run)
    if on_megatron(run):
        section, state = "critic.megatron", engines.megatron(has_reference=False, offloads_optimizer=False)
    else:
        section = "critic.fsdp" if version_of(run).has("critic.fsdp.param_offload") else "critic.model.fsdp_config"
        state = engines.fsdp(has_reference=False, offloads_all=False, shards=keys.count(f"{section}.fsdp_size") or None)
    weights, optimizer = (keys.get(f"{section}.{part}_offload") for part in ("param", "optimizer"))
    parked = held(weights=weights, gradients=weights, optimizer=optimizer)
    return Critic(replace(state, parked=parked), lora_rank=keys.count("critic.model.lora_rank"))
