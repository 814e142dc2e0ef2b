"""Flags of Megatron-Core that need, exclude or disable each other.

A rule without a source is one of its validators': `validate_args`, or that of a config class.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlrun.backends.native.conditions import EffectiveConfig, above, among, any_set, is_set, none_of, on, one_of
from rlrun.backends.native.rules import Rule, check_rules, when
from rlrun.findings import Finding, error, note, warning

_TENSOR, _PIPELINE, _CONTEXT, _EXPERT = (
    above(f"model.parallel.{kind}", 1) for kind in ("tensor", "pipeline", "context", "expert")
)
_SHARDED = "use-distributed-optimizer"
_FULL, _SELECTIVE = among("recompute-granularity", "full"), among("recompute-granularity", "selective")
_LAYER_GRAPHS = among("cuda-graph-impl", "local", "transformer_engine")
_DECAY = "lr-decay-iters"
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL_OR_LATER = re.compile(r"g?b[1-9]00|rtx.?(pro|50)", re.IGNORECASE)

RULES: Sequence[Rule] = (
    when("overlap-param-gather").requires(on(_SHARDED), on("overlap-grad-reduce")),
    when("overlap-param-gather-with-optimizer-step").requires(
        "overlap-param-gather", among("ckpt-format", "torch"), _PIPELINE
    ),
    when("use-precision-aware-optimizer").requires(on(_SHARDED)),  # get_megatron_optimizer
    when("fp8-param-gather").requires("fp8-format", _SHARDED),
    when("fp4-param-gather").requires("fp4-format", _SHARDED),
    when("fp16-lm-cross-entropy").requires("fp16"),
    *(
        when(among(f"{state}-dtype", "fp16", "bf16", "fp8")).requires("use-precision-aware-optimizer")
        for state in ("main-grads", "main-params", "exp-avg", "exp-avg-sq")
    ),
    when(_FULL).requires(is_set("recompute-method", "uniform"), is_set("recompute-num-layers", 1)),
    when("distribute-saved-activations").requires(_FULL, _TENSOR),
    when("tp-comm-overlap").requires("sequence-parallel", _TENSOR),
    when("defer-embedding-wgrad-compute").requires(_PIPELINE),
    when(among("attention-backend", "local")).requires(among("spec", "local")),
    when(among("ckpt-format", "torch_dcp")).requires("use-torch-fsdp2"),
    when(among("ckpt-format", "fsdp_dtensor")).requires("use-megatron-fsdp"),
    when("use-megatron-fsdp").requires(among("ckpt-format", "fsdp_dtensor")),
    when("use-torch-fsdp2").requires("no-gradient-accumulation-fusion", "untie-embeddings-and-output-weights"),
    when("fsdp-manual-registration").requires("use-megatron-fsdp", "use-nccl-ub"),
    when(among("weight-decay-incr-style", "linear", "cosine")).requires("start-weight-decay", "end-weight-decay"),
    when("load-main-params-from-ckpt").requires("no-load-optim"),
    when("overlap-moe-expert-parallel-comm").requires(_EXPERT),
    when("moe-enable-deepep").requires(among("moe-token-dispatcher-type", "flex")),
    when("moe-pad-expert-input-to-capacity").requires("moe-expert-capacity-factor"),
    when("moe-router-enable-expert-bias").requires(among("moe-router-score-function", "sigmoid", "sqrtsoftplus")),
    when("moe-router-padding-for-fp8").requires("fp8-format"),
    when(_TENSOR, "num-experts").requires(on("sequence-parallel")),  # MoELayer.forward raises at the first update.
    when("first-last-layers-bf16", "fp8-format", among("fp8-recipe", None, False, "delayed")).requires(
        one_of("fp8-recipe", "tensorwise", "blockwise")
    ),
    when("fp8-param-gather", "fp8-format", none_of("fp8-recipe", None, False, "delayed")).excludes(
        "optimizer-cpu-offload"
    ),
    when("fp16").excludes("bf16"),
    when("fp4-format").excludes("fp8-format"),
    when(among("main-grads-dtype", "bf16")).excludes("accumulate-allreduce-grads-in-fp32"),
    when(among("optimizer", "sgd", "muon", "dist_muon", "lion", "soap", "adaptive_muon")).excludes(
        "use-precision-aware-optimizer"
    ),
    when("recompute-method").excludes(_SELECTIVE, "recompute-activations"),
    when("recompute-num-layers").excludes(_SELECTIVE),
    when("moe-layer-recompute").excludes(_FULL),
    when("distribute-saved-activations").excludes("sequence-parallel"),
    when(none_of("cpu-offloading-num-layers", None, 0)).excludes(_PIPELINE, "recompute-granularity", _LAYER_GRAPHS),
    when("use-torch-fsdp2").excludes(_SHARDED, _PIPELINE, _EXPERT, "fp16"),
    when("squared-relu").excludes("swiglu"),
    when("quick-geglu").excludes("swiglu", "squared-relu"),
    when("multi-latent-attention").excludes("group-query-attention"),
    when("save-params-interval").excludes("overlap-param-gather"),
    # OptimizerParamScheduler.__init__
    when("use-checkpoint-opt-param-scheduler").excludes("override-opt-param-scheduler"),
    *(
        when(f"fp8-{name}").unused_unless("fp8-format")
        for name in ("recipe", "margin", "amax-history-len", "amax-compute-algo")
    ),
    when("optimizer-offload-fraction").unused_unless(on("optim.offload")),
    when("overlap-cpu-optimizer-d2h-h2d").unused_unless(on("optim.offload")),
    when(none_of("min-lr", None, 0)).unused_unless(one_of("optim.schedule", "cosine", "linear")),
    when("sgd-momentum").unused_unless(among("optimizer", "sgd")),
    when(any_set("moe-(router|aux-loss|z-loss|token-dispatcher|expert-capacity)-.*"), "hidden-size").unused_unless(
        "num-experts"
    ),
    when("fp8-interval").ignored("Transformer Engine has ignored it since 1.8"),
    when("use-mcore-models").ignored("there are no other models"),
    when("ckpt-fully-parallel-save").ignored("saves are parallel unless --no-ckpt-fully-parallel-save is given"),
    *(when(name).ignored("--ckpt-format has replaced it") for name in ("use-dist-ckpt", "dist-ckpt-format")),
)


def check(config: EffectiveConfig) -> Iterator[Finding]:
    """Check what the rules cannot say."""
    yield from _schedule(config)
    yield from _cuda_graphs(config)
    yield from _connections(config)
    if config["optimizer"] == "sgd":
        for key in ("optim.adam_beta1", "optim.adam_beta2", "optim.adam_eps"):
            message = f"{key} has no effect with {config.shown('optimizer')}."
            yield note("no-effect", message, key, config.source("optimizer"), fix=config.undo("optimizer"))


def check_as_advice(rules: Sequence[Rule], config: EffectiveConfig, release: str) -> Iterator[Finding]:
    """Hold a run to the rules of a release that is not its own, where each may have been lifted."""
    for found in check_rules(rules, config, set()):
        message = f"In {config.version.framework} {release}, though maybe not in yours: {found.message}"
        yield replace(found, level="warning" if found.level == "error" else found.level, message=message)


def _schedule(config: EffectiveConfig) -> Iterator[Finding]:
    # OptimizerParamScheduler.__init__, which runs after the model is built.
    run, optim = config.run, config.run.optim
    for name in ("min-lr", "lr-warmup-init"):
        if not 0 <= (config.number(name) or 0) <= optim.lr:
            message = f"{config.shown(name)} must lie between 0 and optim.lr={optim.lr:g}."
            yield error("conflict", message, config.source(name), "optim.lr", fix=config.undo(name))
    decay = config.number(_DECAY)
    if decay is None or _DECAY not in config.user_keys:
        return
    warmup, length = (steps * run.algorithm.updates_per_step for steps in (optim.warmup_steps, run.run.steps or 0))
    counts = f"{config.shown(_DECAY)} counts the warm-up's updates too"
    key, fix = config.source(_DECAY), config.undo(_DECAY)
    if decay <= warmup:
        message = f"{counts}, so it must be more than {warmup}, or Megatron fails at start-up."
        yield error("warmup-too-long", message, key, "optim.warmup_steps", fix=fix)
    elif decay < length and optim.schedule != "constant":
        message = (
            f"{counts}, so the rate is flat, at {config.number('min-lr') or 0}, for the last {length - decay:g} of "
            f"{length} updates."
        )
        yield warning("schedule-ends-early", message, key, "run.steps", fix=fix)


def _cuda_graphs(config: EffectiveConfig) -> Iterator[Finding]:
    if _FULL.holds(config) and _LAYER_GRAPHS.holds(config):
        names = (_LAYER_GRAPHS.key, "rl-persist-cuda-graphs", "rl-training-cuda-graphs")
        fix = [config.native.assignment(name, False) for name in names if config[name]]
        message = f"Megatron refuses {config.shown(_FULL.key)} with CUDA graphs of single layers."
        yield error("recompute-with-cuda-graphs", message, config.source(_FULL.key), config.source(names[0]), fix=fix)


def _connections(config: EffectiveConfig) -> Iterator[Finding]:
    run, key = config.run, f"backend.variables.{_CONNECTIONS}"
    is_one = run.variables.get(_CONNECTIONS) == "1"
    if fsdp := next((name for name in ("use-torch-fsdp2", "use-megatron-fsdp") if config[name]), None):
        if is_one:
            message = f"Megatron refuses {config.shown(fsdp)} with {_CONNECTIONS}=1."
            yield error("conflict", message, config.source(fsdp), key, fix=[f"{key}=8"])
    elif not (is_one or config["overlap-moe-expert-parallel-comm"]):
        split = next((one.key for one in (_TENSOR, _CONTEXT) if one.holds(config)), None)
        if split and not _BLACKWELL_OR_LATER.match(run.hardware.gpu or ""):
            message = f"Before Blackwell, Megatron refuses {config.shown(split)} without {_CONNECTIONS}=1."
            yield error("conflict", message, key, split, fix=[f"{key}=1"])
