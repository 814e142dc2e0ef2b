"""What SkyRL does with memory, as read in its source."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Facts
from rlrun.backends.skyrl import translate
from rlrun.backends.skyrl.versions import native_keys
from rlrun.config.schema import Run
from rlrun.memory import engines
from rlrun.memory.usage import EVERYTHING, Critic, Engine, Parallelism, Pass, Usage, unpadded_tokens

USUAL_FRACTION = 0.8


def usage(run: Run, facts: Facts) -> Usage | None:
    layout, lengths = Parallelism.of(run), translate.lengths(run)
    if layout is None or lengths.context is None or lengths.response is None:
        return None
    longest, on_megatron = lengths.context + lengths.response, run.training_engine == "megatron"
    native = native_keys(run)
    has_reference, offloads = run.algorithm.uses_reference, run.optim.offload
    if on_megatron:
        state = engines.megatron(has_reference=has_reference, offloads_optimizer=offloads)
        logit_bytes = 0 if native.get("trainer.fused_lm_head_logprob") else engines.split_logit_bytes(run)
    else:
        # FSDPPolicyWorkerBase.init_model loads fp32 weights, under LoRA too.
        shards = native.count("trainer.policy.fsdp_config.fsdp_size") or None
        state = engines.fsdp(has_reference=has_reference, offloads_all=offloads, shards=shards)
        logit_bytes = engines.whole_logit_bytes(run)
    tokens = unpadded_tokens(run, layout, longest, run.optim.micro_batch_tokens)
    whole_context = None if run.rollout.engine == "sglang" else layout.shape.context_tokens
    return Usage(
        layout=layout,
        state=replace(state, parked=EVERYTHING) if layout.colocated else state,
        largest_pass=Pass(*tokens, logit_bytes, is_fused=on_megatron),
        engine=Engine(
            gpus=run.rollout.engine_gpus,
            fraction=run.rollout.engine_memory_fraction or USUAL_FRACTION,
            sleeps_on_host=bool(run.model.lora.rank),
            window_tokens=native.count(translate.WINDOW) or translate.engine_window(run) or whole_context,
        ),
        sample_tokens=longest,
        critic=_critic(run) if translate.has_critic(run) else None,
        expert_tensor=native.count("trainer.policy.megatron_config.expert_tensor_parallel_size") or None,
    )


def _critic(run: Run) -> Critic:
    native = native_keys(run)
    offloads = bool(native.get(translate.CRITIC_OFFLOAD, run.optim.offload))
    shards = native.count("trainer.critic.fsdp_config.fsdp_size") or None
    # worker_dispatch.py keeps one model at a time on the GPUs that they share.
    state = replace(engines.fsdp(has_reference=False, offloads_all=offloads, shards=shards), parked=EVERYTHING)
    return Critic(state, native.count("trainer.critic.model.lora.rank"), "critic" in translate.own_gpus(run))
