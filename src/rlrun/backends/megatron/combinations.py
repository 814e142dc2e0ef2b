"""Flags that need, exclude or disable each other in Megatron-RL, beyond what holds for all of Megatron-Core.

A rule without a source is one of its validators': `validate_args`, or that of a config class.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rlrun.backends import mcore
from rlrun.backends.mapping import Setting
from rlrun.backends.mcore.combinations import ignored
from rlrun.backends.mcore.given import Clash, Given, Needs, clashing, idle, unmet
from rlrun.backends.megatron import flags
from rlrun.config.schema import Run
from rlrun.findings import Finding, error, note, warning

_AHEAD, _RUN_AHEAD = ("rl-partial-rollouts",), "rollout.asynchronous=true"
_GRAPHS = "cuda-graph-impl=local|transformer_engine|full_iteration"
_UNIFIED_MEMORY = "inference-dynamic-batching-unified-memory-level=1"
_CACHE_MODES = ("inference-kv-cache-management-mode", "rl-kv-cache-management-mode")
_OWN_LAYOUT = (
    *(f"rl-inference-{kind}-model-parallel-size" for kind in ("tensor", "pipeline", "expert", "expert-tensor")),
    "inference-shards",
)

NEEDS = (
    Needs("async-save", ("use-persistent-ckpt-worker",), "{}use-persistent-ckpt-worker=true"),
    Needs("rl-submission-granularity=R|G", _AHEAD, _RUN_AHEAD),
    Needs("rl-consumption-granularity=G", ("rl-submission-granularity=R|G",)),
    Needs("rl-training-cuda-graphs", (_GRAPHS,)),
    # _set_wandb_writer in global_vars.py
    Needs("wandb-project", ("wandb-exp-name",), "{}wandb-exp-name=rlrun"),
    # load_checkpoint exits at the first restart.
    Needs("no-save-optim", ("no-load-optim",), "{}no-load-optim=true"),
)

SWITCHED_ON_BY = {
    "delay-wgrad-compute": "overlap-moe-expert-parallel-comm",
    "ep-overlap-early-attn-memory-release": "overlap-moe-expert-parallel-comm",
    "overlap-p2p-communication-warmup-flush": "num-layers-per-virtual-pipeline-stage",
    "overlap-outer-communication": "use-megatron-fsdp",
    "fine-grained-activation-offloading": "offload-modules",
    "batch-invariant-mode": "flash-attention-version=3|4",
    "moe-ep-invariant-combine": "batch-invariant-mode",
    "cross-entropy-mxfp8-grad": "fp8-output-proj",
    "fp8-output-proj": "fp8-recipe=mxfp8",
    "moe-paged-stash": "moe-expert-rank-capacity-factor",
    "moe-shortcut-connection": "num-experts",
    "moe-shortcut-parallel": "moe-shortcut-connection",
    "moe-shortcut-post-norm": "moe-shortcut-connection",
    "moe-use-norm-before-up-proj": "moe-latent-size",
    "moe-virtual-expert-load-balance": "moe-token-dispatcher-type=flex",
    "moe-training-matches-inference": "transformer-impl=inference_optimized",
    "inference-fuse-tp-communication": "transformer-impl=inference_optimized",
    "inference-disable-triton-nvls-kernels": "transformer-impl=inference_optimized",
    "inference-shortcut-moe-overlap": "inference-dynamic-batching",
    "moe-router-padding-for-quantization": "fp8-format",
    "use-te-activation-func": "no-bias-swiglu-fusion",
    "mla-down-proj-fusion": "multi-latent-attention",
    "dsa-fwd-use-dense-attn": "experimental-attention-variant=dsa",
    "dsa-reset-indexer-on-load": "experimental-attention-variant=dsa",
    "gdn-gated-output-norm-fusion": "experimental-attention-variant=gdn|gated_delta_net",
    "gdn-pre-gated-delta-rule-fusion": "experimental-attention-variant=gdn|gated_delta_net",
    "use-fused-mhc": "enable-mhc-connections",
    "mhc-recompute-attn-cuda-graph-split": "enable-mhc-connections",
    "wide-residual-learned-retention": "wide-residual",
    "dynamic-context-parallel": "max-seqlen-per-dp-cp-rank",
    "use-varlen-dataset": "max-seqlen-per-dp-cp-rank",
    "replication": "replication-jump",
    "stream-ckpt-dequant": "no-load-optim",
}
"""Options of a feature, which are refused without it."""

CLASHES = (
    Clash("enable-cuda-graph", (_GRAPHS,)),
    Clash("external-cuda-graph", (_GRAPHS,)),
    *(Clash(f"{name}=offload", (_UNIFIED_MEMORY,)) for name in _CACHE_MODES),
    *(Clash(name, ("mock-data",)) for name in ("data-path", "train-data-path", "valid-data-path", "test-data-path")),
    Clash("fim-data", ("mock-data",)),
    Clash("rl-offload-optimizer-during-inference", ("skip-train",)),
)

IDLE = (
    Needs("rl-sequence-packing-algo", (flags.PACKING,), f"{{}}{flags.PACKING}=true"),
    Needs("rl-sequence-packing-max-sequences-per-bin", (flags.PACKING,), f"{{}}{flags.PACKING}=true"),
    Needs("recompute-modules", ("recompute-granularity=selective",)),
)

IGNORED_MATHS = {
    "rl-default-top-k": "it is never sent to the engine, as rollout.top_p is",  # MegatronLocal.base_generate
    "top_k": "only the inference examples read it, while rollout.top_p does reach the engine",
    "num-tokens-to-generate": "rollout.max_total_tokens is the one limit",
    "rampup-batch-size": "the batch has one size throughout",  # init_num_microbatches_calculator
}
"""Without these the run is not the one that was asked for."""

IGNORED = {
    "per-split-data-args-path": "the RL loop builds no data set",  # build_train_valid_test_data_loaders
    "data-args-path": "the RL loop builds no data set",
    "reuse-grad-buf-for-mxfp8-param-ag": "it follows from --fp8-param-gather",
}

REFUSED = {
    "reset-attention-mask": "train_rl.py asserts that it is off",
    "yaml-cfg": "it would replace every other argument",
    "refit-method=nccl_m2n": "the RL loop cannot use it",
    "init-method-xavier-uniform": "the model's config fails on it, and the weights come from a checkpoint",
}


def check(run: Run, settings: Sequence[Setting]) -> Iterator[Finding]:
    given = Given(run, settings)
    yield from mcore.check_flags(run, settings)
    yield from unmet(given, [*NEEDS, *(Needs(option, (feature,)) for option, feature in SWITCHED_ON_BY.items())])
    yield from clashing(given, CLASHES)
    yield from idle(given, IDLE)
    yield from ignored(given, IGNORED_MATHS, "error")
    yield from ignored(given, IGNORED)
    for flag in filter(given.holds, REFUSED):
        message = f"{given.shown(flag)} cannot work in Megatron-RL: {REFUSED[flag]}. Use {given.undoing(flag)}."
        yield error("unsupported", message, given.key(flag))
    yield from _generation(given)
    yield from _sizes(given)
    yield from _offload(given)


def _generation(given: Given) -> Iterator[Finding]:
    lag, in_flight = "rl-generation-lag", "rl-max-inflight-requests"
    limits = {lag: (-1, 0), in_flight: (1, given.run.algorithm.samples_per_step)}
    for name, (least, in_step) in limits.items():
        if (value := given.number(name)) is not None and value < least:
            message = f"{given.shown(name)} must be at least {least}. Use {given.undoing(name)}."
            yield error("bad-value", message, given.key(name))
        elif value is not None and value > in_step:
            yield from unmet(given, [Needs(name, _AHEAD, _RUN_AHEAD)])
    yield from clashing(given, [Clash(in_flight, (lag,))])
    graphs = given.number(name := "inference-dynamic-batching-num-cuda-graphs")
    if given.holds("cuda-graph-impl=local") and graphs is not None and graphs < 1 and graphs != -1:
        message = f"With local CUDA graphs, {given.shown(name)} must be above 0, or -1. Try {given.key(name)}=1."
        yield error("bad-value", message, given.key(name))
    if given.holds(name := "inference-max-requests"):
        better = given.key("inference-dynamic-batching-max-requests")
        message = f"Nothing in Megatron reads {given.key(name)}; {better} limits the engine's requests."
        yield note("ignored-key", message, given.key(name))


def _sizes(given: Given) -> Iterator[Finding]:
    for name in filter(given.holds, ("eval-global-batch-size", "eval-micro-batch-size")):
        message = (
            f"The RL loop evaluates by generating, so {given.shown(name)} can only make Megatron refuse the batch. "
            f"Use {given.undoing(name)}."
        )
        yield error("conflict", message, given.key(name))
    name, every = "log-memory-interval", given.number("log-interval") or 100
    if (given.number(name) or 0) % every:
        message = f"{given.shown(name)} must be a multiple of --log-interval {every}. Try {given.key(name)}={every}."
        yield error("conflict", message, given.key(name), given.key("log-interval"))


def _offload(given: Given) -> Iterator[Finding]:
    name = "rl-offload-inference-model-weights"
    has_copy = any(layout in given.values for layout in _OWN_LAYOUT) or given.run.model.parallel.context > 1
    if given.holds(name) and not has_copy:
        message = (
            f"Megatron refuses {given.shown(name)} where the training model generates, as there is no second copy. "
            f"Use {given.undoing(name)}."
        )
        yield error("conflict", message, given.key(name), "rollout.engine_gpus")
    if not given.run.optim.offload:
        return
    # FileSystemWriterAsync.preload_tensors does not copy what is in host memory.
    if given.holds(name := "async-save"):
        message = (
            "With optim.offload=true, an asynchronous save can read the optimiser's state while the next update "
            f"changes it. Use {given.undoing(name)}."
        )
        yield warning("async-save-with-offload", message, "optim.offload", given.key(name))
    # MegatronOptimizer.restore_from_cpu
    if given.holds(name := "rl-offload-optimizer-during-inference"):
        message = (
            f"After each rollout, {given.shown(name)} moves all of the optimiser's state onto the GPU, which undoes "
            f"optim.offload=true. Use {given.undoing(name)}."
        )
        yield warning("offload-undone", message, "optim.offload", given.key(name))
