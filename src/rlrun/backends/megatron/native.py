"""Megatron-RL's own flags, and the rules among them beyond those of all Megatron-Core.

A rule without a source is one of its validators': `validate_args`, or that of a config class.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from rlrun.backends.mcore import native as mcore_native
from rlrun.backends.megatron import translate
from rlrun.backends.megatron.versions import VERSIONS, version_of
from rlrun.backends.native.check import Limit, NativeSpec
from rlrun.backends.native.conditions import Condition, EffectiveConfig, above, among, is_set, on
from rlrun.backends.native.rules import Rule, when
from rlrun.findings import Finding, error, note, warning

_LOGGING_AND_TIME_LIMITS = re.compile(r"(no-)?(log|wandb|tensorboard|timing|exit)-.*|.*(straggler|-timeout-).*")
_MEMORY_AND_SPEED = re.compile(
    r"(no-)?(overlap|ckpt|dist-ckpt|recompute|inference-dynamic-batching|rl-offload|rl-profile)\b.*"
    r"|.*cuda-graph.*|.*-fusion|async-save|use-persistent-ckpt-worker|use-distributed-optimizer|sequence-parallel"
    r"|attention-backend|empty-unused-memory-level|inference-max-requests|decoder-(first|last)-pipeline-num-layers"
)
_ALIASES = {
    name: translate.CONFLICTING[name]
    for name in ("model-temperature", "temperature", "top_p", "model-parallel-size", "checkpoint-activations")
}
_AHEAD, _RUN_AHEAD = "rl-partial-rollouts", ["rollout.asynchronous=true"]
_LAG, _IN_FLIGHT = "rl-generation-lag", "rl-max-inflight-requests"
_GRAPHS = among("cuda-graph-impl", "local", "transformer_engine", "full_iteration")
_OWN_LAYOUT = (
    *(f"rl-inference-{kind}-model-parallel-size" for kind in ("tensor", "pipeline", "expert", "expert-tensor")),
    "inference-shards",
)
_SWITCHED_ON_BY: Mapping[str, Condition | str] = {
    "delay-wgrad-compute": "overlap-moe-expert-parallel-comm",
    "ep-overlap-early-attn-memory-release": "overlap-moe-expert-parallel-comm",
    "overlap-p2p-communication-warmup-flush": "num-layers-per-virtual-pipeline-stage",
    "overlap-outer-communication": "use-megatron-fsdp",
    "fine-grained-activation-offloading": "offload-modules",
    "batch-invariant-mode": among("flash-attention-version", 3, 4),
    "moe-ep-invariant-combine": "batch-invariant-mode",
    "cross-entropy-mxfp8-grad": "fp8-output-proj",
    "fp8-output-proj": among("fp8-recipe", "mxfp8"),
    "moe-paged-stash": "moe-expert-rank-capacity-factor",
    "moe-shortcut-connection": "num-experts",
    "moe-shortcut-parallel": "moe-shortcut-connection",
    "moe-shortcut-post-norm": "moe-shortcut-connection",
    "moe-use-norm-before-up-proj": "moe-latent-size",
    "moe-virtual-expert-load-balance": among("moe-token-dispatcher-type", "flex"),
    "moe-training-matches-inference": among("transformer-impl", "inference_optimized"),
    "inference-fuse-tp-communication": among("transformer-impl", "inference_optimized"),
    "inference-disable-triton-nvls-kernels": among("transformer-impl", "inference_optimized"),
    "inference-shortcut-moe-overlap": "inference-dynamic-batching",
    "moe-router-padding-for-quantization": "fp8-format",
    "use-te-activation-func": "no-bias-swiglu-fusion",
    "mla-down-proj-fusion": "multi-latent-attention",
    "dsa-fwd-use-dense-attn": among("experimental-attention-variant", "dsa"),
    "dsa-reset-indexer-on-load": among("experimental-attention-variant", "dsa"),
    "gdn-gated-output-norm-fusion": among("experimental-attention-variant", "gdn", "gated_delta_net"),
    "gdn-pre-gated-delta-rule-fusion": among("experimental-attention-variant", "gdn", "gated_delta_net"),
    "use-fused-mhc": "enable-mhc-connections",
    "mhc-recompute-attn-cuda-graph-split": "enable-mhc-connections",
    "wide-residual-learned-retention": "wide-residual",
    "dynamic-context-parallel": "max-seqlen-per-dp-cp-rank",
    "use-varlen-dataset": "max-seqlen-per-dp-cp-rank",
    "replication": "replication-jump",
    "stream-ckpt-dequant": "no-load-optim",
}
"""Options of a feature, which are refused without it."""
_RULES: Sequence[Rule] = (
    *mcore_native.RULES,
    when("async-save").requires(on("use-persistent-ckpt-worker")),
    when(among("rl-submission-granularity", "R", "G")).requires(_AHEAD, fix=_RUN_AHEAD),
    when(above(_LAG, 0)).requires(_AHEAD, fix=_RUN_AHEAD),
    when(among("rl-consumption-granularity", "G")).requires(among("rl-submission-granularity", "R", "G")),
    when("rl-training-cuda-graphs").requires(_GRAPHS),
    when("wandb-project").requires(is_set("wandb-exp-name", "rlrun")),  # _set_wandb_writer in global_vars.py
    when("no-save-optim").requires(on("no-load-optim")),  # load_checkpoint exits at the first restart.
    *(when(option).requires(feature) for option, feature in _SWITCHED_ON_BY.items()),
    *(when(name).excludes(_GRAPHS) for name in ("enable-cuda-graph", "external-cuda-graph")),
    *(
        when(among(f"{part}-kv-cache-management-mode", "offload")).excludes(
            among("inference-dynamic-batching-unified-memory-level", 1)
        )
        for part in ("inference", "rl")
    ),
    *(when(f"{part}data-path").excludes("mock-data") for part in ("", "train-", "valid-", "test-")),
    when("fim-data").excludes("mock-data"),
    when("rl-offload-optimizer-during-inference").excludes("skip-train"),
    when(_IN_FLIGHT).excludes(_LAG),
    when("rl-sequence-packing-algo").unused_unless(on(translate.PACKING)),
    when("rl-sequence-packing-max-sequences-per-bin").unused_unless(on(translate.PACKING)),
    when("recompute-modules").unused_unless(among("recompute-granularity", "selective")),
    # Without these four the run is not the one that was asked for. See MegatronLocal.base_generate.
    when("rl-default-top-k").ignored("it is never sent to the engine, as rollout.top_k is", level="error"),
    when("top_k").ignored("only the inference examples do, while rollout.top_k reaches the engine", level="error"),
    when("num-tokens-to-generate").ignored("rollout.max_total_tokens is the one limit", level="error"),
    # init_num_microbatches_calculator
    when("rampup-batch-size").ignored("the batch has one size throughout", level="error"),
    # build_train_valid_test_data_loaders
    *(when(name).ignored("the RL loop builds no data set") for name in ("per-split-data-args-path", "data-args-path")),
    when("reuse-grad-buf-for-mxfp8-param-ag").ignored("it follows from --fp8-param-gather"),
    when("reset-attention-mask").refused("train_rl.py asserts that it is off"),
    when("yaml-cfg").refused("it would replace every other argument"),
    when(among("refit-method", "nccl_m2n")).refused("the RL loop cannot use it"),
    when("init-method-xavier-uniform").refused(
        "the model's config fails on it, and the weights come from a checkpoint"
    ),
    *(
        when(name).refused(
            "the RL loop evaluates by generating, so it can only make the batch invalid", code="conflict"
        )
        for name in ("eval-global-batch-size", "eval-micro-batch-size")
    ),
)
_LIMITS = (Limit(_LAG, bounds=(-1, math.inf)), Limit(_IN_FLIGHT, bounds=(1, math.inf)))


def _rules(config: EffectiveConfig) -> Iterator[Rule]:
    if not version_of(config.run).is_other_tree:
        yield from _release_rules(config)


def _check_other_tree(config: EffectiveConfig) -> Iterator[Finding]:
    if version_of(config.run).is_other_tree:
        yield from mcore_native.check_as_advice(list(_release_rules(config)), config, VERSIONS[0].name)


def _release_rules(config: EffectiveConfig) -> Iterator[Rule]:
    yield from _RULES
    yield when(above(_IN_FLIGHT, config.run.algorithm.samples_per_step)).requires(_AHEAD, fix=_RUN_AHEAD)


def _check_sizes(config: EffectiveConfig) -> Iterator[Finding]:
    native, name = config.native, "inference-dynamic-batching-num-cuda-graphs"
    graphs = config.number(name)
    if config["cuda-graph-impl"] == "local" and graphs is not None and graphs < 1 and graphs != -1:
        message = f"With local CUDA graphs, {config.shown(name)} must be above 0, or -1."
        yield error("bad-value", message, native.key(name), fix=[native.assignment(name, 1)])
    name = "inference-max-requests"
    if is_set(name).holds(config):
        better = native.key("inference-dynamic-batching-max-requests")
        message = f"Nothing in Megatron reads {native.key(name)}; {better} limits the engine's requests."
        yield note("ignored-key", message, native.key(name))
    name, every = "log-memory-interval", native.count("log-interval", 100)
    if (config.number(name) or 0) % every:
        message = f"{config.shown(name)} must be a multiple of --log-interval {every}."
        fix = [native.assignment(name, every)]
        yield error("conflict", message, native.key(name), native.key("log-interval"), fix=fix)


def _check_offload(config: EffectiveConfig) -> Iterator[Finding]:
    name = "rl-offload-inference-model-weights"
    has_copy = any(is_set(layout).holds(config) for layout in _OWN_LAYOUT) or config.run.model.parallel.context > 1
    if is_set(name).holds(config) and not has_copy:
        message = (
            f"Megatron refuses {config.shown(name)} where the training model generates, as there is no second copy."
        )
        yield error("conflict", message, config.source(name), "rollout.engine_gpus", fix=config.undo(name))
    if not config.run.optim.offload:
        return
    name = "async-save"  # FileSystemWriterAsync.preload_tensors does not copy what is in host memory.
    if config[name]:
        message = (
            "With optim.offload=true, an asynchronous save can read the optimiser's state while the next update "
            "changes it."
        )
        yield warning("async-save-with-offload", message, "optim.offload", config.source(name), fix=config.undo(name))
    name = "rl-offload-optimizer-during-inference"  # MegatronOptimizer.restore_from_cpu
    if config[name]:
        message = (
            f"After each rollout, {config.shown(name)} moves all of the optimiser's state onto the GPU, which undoes "
            "optim.offload=true."
        )
        yield warning("offload-undone", message, "optim.offload", config.source(name), fix=config.undo(name))


SPEC = NativeSpec(
    logging=_LOGGING_AND_TIME_LIMITS,
    memory_and_speed=_MEMORY_AND_SPEED,
    conflicting=lambda run: translate.CONFLICTING,
    aliases=_ALIASES,
    limits=lambda run: _LIMITS,
    rules=_rules,
    other_reader=lambda run, name: "your Megatron" if version_of(run).has("@computed_flags") else None,
    extra_checks=(mcore_native.check, _check_other_tree, _check_sizes, _check_offload),
)
