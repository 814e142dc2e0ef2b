"""What slime does with memory, as read in its source."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Facts
from rlrun.backends.mcore import checks as mcore_checks
from rlrun.backends.slime import translate
from rlrun.config.schema import Run
from rlrun.memory import engines
from rlrun.memory.usage import (
    BF16,
    EVERYTHING,
    FP32,
    Critic,
    Engine,
    Parallelism,
    Pass,
    Usage,
    native_count,
    unpadded_tokens,
)

USUAL_FRACTION = 0.85
"""SGLang works its own out, and comes to about this on a large GPU."""


def usage(run: Run, facts: Facts) -> Usage | None:
    layout, rollout, native = Parallelism.of(run), run.rollout, run.native_args
    longest = rollout.max_total_tokens or (rollout.max_prompt_tokens or 0) + (translate.response_tokens(run) or 0)
    if layout is None or not longest:
        return None
    has_critic = translate.has_critic(run)  # The two then take turns on the GPUs that train.
    state = engines.megatron(has_reference=run.algorithm.uses_reference, offloads_optimizer=run.optim.offload)
    state = replace(
        state,
        optimizer=FP32 if native.get("use-stateless-adam") else state.optimizer,
        host_copies=BF16,  # The actor's TensorBackuper always holds one.
        parked=EVERYTHING if layout.colocated or has_critic else frozenset(),
        saves_optimizer=not native.get("no-save-optim"),
    )
    budget = run.optim.micro_batch_tokens
    tokens = unpadded_tokens(run, layout, longest, budget and budget * run.model.parallel.context)
    return Usage(
        layout=layout,
        state=state,
        largest_pass=Pass(*tokens, engines.split_logit_bytes(run), is_fused=True),
        engine=Engine(gpus=rollout.engine_gpus, fraction=translate.memory_fraction(run) or USUAL_FRACTION),
        sample_tokens=longest,
        critic=Critic(replace(state, host_copies=0)) if has_critic else None,
        expert_tensor=native_count(run, "expert-tensor-parallel-size"),
        end_stages=tuple(native_count(run, name) for name in mcore_checks.UNEVEN_STAGES),
    )
