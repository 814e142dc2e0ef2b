"""What Megatron-RL does with memory, as read in its source."""

from __future__ import annotations

from dataclasses import replace

from rlrun.backends.base import Facts
from rlrun.backends.mapping import micro_batch_size
from rlrun.backends.mcore import checks as mcore_checks
from rlrun.backends.megatron import translate
from rlrun.config.schema import Run
from rlrun.memory import engines
from rlrun.memory.usage import BF16, FP32, Engine, Parallelism, Pass, Remedy, Usage, held, native_count

_LOGIT_BYTES = 3 * BF16
"""get_logprobs gathers the whole vocabulary on each GPU. A log-softmax and two gradients are alive at once."""
_FP8_COPIES = 2
"""Transformer Engine keeps each matrix in FP8, and its transpose."""
_RULED_OUT_BY = {
    "model.recompute": ("cuda-graph-impl", "rl-persist-cuda-graphs"),
    "optim.offload": ("async-save", "use-persistent-ckpt-worker"),
}


def usage(run: Run, facts: Facts) -> Usage | None:
    layout, longest, native = Parallelism.of(run), translate.sequence_length(run), run.native_args
    if layout is None or longest is None:
        return None
    # train() copies the starting weights to the host whatever the KL's weight.
    state = engines.megatron(
        has_reference=True,
        offloads_optimizer=run.optim.offload,
        shards_optimizer=bool(native.get("use-distributed-optimizer")),
    )
    parks = native.get("rl-offload-optimizer-during-inference")
    state = replace(
        state,
        working_copies=_FP8_COPIES if native.get("fp8-format") and not native.get("fp8-param-gather") else 0,
        # The policy waits on the host while the reference scores, and an offloaded optimiser pins its gradients there.
        host_copies=BF16 + (FP32 / layout.replicas if run.optim.offload else 0),
        parked=held(optimizer=parks, gradients=parks),
        saves_optimizer=not native.get("no-save-optim"),
    )
    tokens = micro_batch_size(run) * longest  # Each sample is padded to the limit.
    return Usage(
        layout=layout,
        state=state,
        largest_pass=Pass(tokens, tokens, _LOGIT_BYTES, is_fused=True),
        engine=_engine(run),
        sample_tokens=longest,
        expert_tensor=native_count(run, "expert-tensor-parallel-size"),
        end_stages=tuple(native_count(run, name) for name in mcore_checks.UNEVEN_STAGES),
        remedies=tuple(_remedy(run, key) for key in _RULED_OUT_BY),
    )


def _engine(run: Run) -> Engine:
    """Describe the engine. It uses the weights that train, unless it has its own layout, as with context splits."""
    native, tensor = run.native_args, run.model.parallel.tensor
    has_own_weights = bool(translate.engine_tensor(run)) or run.model.parallel.context > 1
    is_pageable = bool(native.get("inference-dynamic-batching-unified-memory-level"))
    return Engine(
        gpus=translate.engine_tensor(run) or tensor,
        cache_bytes=translate.buffer_bytes(run),
        cache_is_pageable=is_pageable,
        has_own_weights=has_own_weights,
        stays=not is_pageable and native.get("rl-kv-cache-management-mode", "persist") == "persist",
    )


def _remedy(run: Run, key: str) -> Remedy:
    return ((key, True), *((f"native.megatron.{flag}", None) for flag in _RULED_OUT_BY[key] if flag in run.native_args))
