"""Flags of Megatron-Core that need, exclude or disable each other.

A rule without a source is one of its validators': `validate_args`, or that of a config class.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from rlrun.backends.mapping import Setting
from rlrun.backends.mcore.given import Clash, Given, Needs, clashing, idle, unmet
from rlrun.backends.mcore.schedule import check_schedule
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, Level, error, note, warning

_TENSOR, _PIPELINE = "tensor-model-parallel-size", "pipeline-model-parallel-size"
_SHARDED = "use-distributed-optimizer"
_FULL, _SELECTIVE = "recompute-granularity=full", "recompute-granularity=selective"
_FSDP = ("use-torch-fsdp2", "use-megatron-fsdp")
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL_OR_LATER = re.compile(r"g?b[1-9]00|rtx.?(pro|50)", re.IGNORECASE)

NEEDS = (
    Needs(
        "overlap-param-gather", (_SHARDED, "overlap-grad-reduce"), f"{{}}{_SHARDED}=true {{}}overlap-grad-reduce=true"
    ),
    Needs("overlap-param-gather-with-optimizer-step", ("overlap-param-gather", "ckpt-format=torch", _PIPELINE)),
    # get_megatron_optimizer
    Needs("use-precision-aware-optimizer", (_SHARDED,), f"{{}}{_SHARDED}=true"),
    Needs("fp8-param-gather", ("fp8-format", _SHARDED)),
    Needs("fp4-param-gather", ("fp4-format", _SHARDED)),
    Needs("fp16-lm-cross-entropy", ("fp16",)),
    *(
        Needs(f"{state}-dtype=fp16|bf16|fp8", ("use-precision-aware-optimizer",))
        for state in ("main-grads", "main-params", "exp-avg", "exp-avg-sq")
    ),
    Needs(_FULL, ("recompute-method", "recompute-num-layers"), "{}recompute-method=uniform {}recompute-num-layers=1"),
    Needs("distribute-saved-activations", (_FULL, _TENSOR)),
    Needs("tp-comm-overlap", ("sequence-parallel", _TENSOR)),
    Needs("defer-embedding-wgrad-compute", (_PIPELINE,)),
    Needs("attention-backend=local", ("spec=local",), "{}attention-backend=flash"),
    Needs("ckpt-format=torch_dcp", ("use-torch-fsdp2",), "{}ckpt-format=torch_dist"),
    Needs("ckpt-format=fsdp_dtensor", ("use-megatron-fsdp",), "{}ckpt-format=torch_dist"),
    Needs("use-megatron-fsdp", ("ckpt-format=fsdp_dtensor",)),
    Needs("use-torch-fsdp2", ("no-gradient-accumulation-fusion", "untie-embeddings-and-output-weights")),
    Needs("fsdp-manual-registration", ("use-megatron-fsdp", "use-nccl-ub")),
    Needs("weight-decay-incr-style=linear|cosine", ("start-weight-decay", "end-weight-decay")),
    Needs("load-main-params-from-ckpt", ("no-load-optim",)),
    Needs("overlap-moe-expert-parallel-comm", ("expert-model-parallel-size",)),
    Needs("moe-enable-deepep", ("moe-token-dispatcher-type=flex",)),
    Needs("moe-pad-expert-input-to-capacity", ("moe-expert-capacity-factor",)),
    Needs("moe-router-enable-expert-bias", ("moe-router-score-function=sigmoid|sqrtsoftplus",)),
    Needs("moe-router-padding-for-fp8", ("fp8-format",)),
)

CLASHES = (
    Clash("fp16", ("bf16",)),
    Clash("fp4-format", ("fp8-format",)),
    Clash("main-grads-dtype=bf16", ("accumulate-allreduce-grads-in-fp32",)),
    Clash("optimizer=sgd|muon|dist_muon|lion|soap|adaptive_muon", ("use-precision-aware-optimizer",)),
    Clash("recompute-method", (_SELECTIVE, "recompute-activations")),
    Clash("recompute-num-layers", (_SELECTIVE,)),
    Clash("moe-layer-recompute", (_FULL,)),
    Clash("distribute-saved-activations", ("sequence-parallel",)),
    Clash(
        "cpu-offloading-num-layers", (_PIPELINE, "recompute-granularity", "cuda-graph-impl=local|transformer_engine")
    ),
    Clash("use-torch-fsdp2", (_SHARDED, _PIPELINE, "expert-model-parallel-size", "fp16")),
    Clash("squared-relu", ("swiglu",)),
    Clash("quick-geglu", ("swiglu", "squared-relu")),
    Clash("multi-latent-attention", ("group-query-attention",)),
    Clash("save-params-interval", ("overlap-param-gather",)),
    # OptimizerParamScheduler.__init__
    Clash("use-checkpoint-opt-param-scheduler", ("override-opt-param-scheduler",)),
)

IDLE = (
    *(Needs(f"fp8-{name}", ("fp8-format",)) for name in ("recipe", "margin", "amax-history-len", "amax-compute-algo")),
    Needs("optimizer-offload-fraction", ("optimizer-cpu-offload",), "optim.offload=true"),
    Needs("overlap-cpu-optimizer-d2h-h2d", ("optimizer-cpu-offload",), "optim.offload=true"),
    Needs("min-lr", ("lr-decay-style=cosine|linear",), "optim.schedule=cosine"),
    Needs("sgd-momentum", ("optimizer=sgd",)),
)

IGNORED: Mapping[str, str] = {
    "fp8-interval": "Transformer Engine has ignored it since 1.8",
    "use-mcore-models": "there are no other models",
    "ckpt-fully-parallel-save": "saves are parallel unless --no-ckpt-fully-parallel-save is given",
    "use-dist-ckpt": "--ckpt-format has replaced it",
    "dist-ckpt-format": "--ckpt-format has replaced it",
}
"""Flags that the parser takes, and why nothing comes of them."""


def check_flags(
    run: Run, settings: Iterable[Setting], implied: Mapping[str, NativeValue] | None = None
) -> Iterator[Finding]:
    """`settings` are those that the Run decides, and `implied` what the framework sets by itself."""
    given = Given(run, settings, implied)
    yield from unmet(given, NEEDS)
    yield from clashing(given, CLASHES)
    yield from idle(given, IDLE)
    yield from ignored(given, IGNORED)
    yield from check_schedule(given)
    yield from _cuda_graphs(given)
    yield from _fp8(given)
    yield from _experts(given)
    yield from _connections(given)
    yield from _other_optimiser(given)


def ignored(given: Given, reasons: Mapping[str, str], level: Level = "warning") -> Iterator[Finding]:
    """A fork's entry point may read any of them."""
    for name in () if given.run.backend.entrypoint else filter(given.holds, reasons):
        message = f"Megatron accepts {given.shown(name)}, but does nothing with it: {reasons[name]}."
        yield replace(warning("ignored-key", f"{message} Use {given.undoing(name)}.", given.key(name)), level=level)


def _cuda_graphs(given: Given) -> Iterator[Finding]:
    graphs = "cuda-graph-impl=local|transformer_engine"
    if given.holds(_FULL) and given.holds(graphs):
        dependants = filter(given.holds, (graphs, "rl-persist-cuda-graphs", "rl-training-cuda-graphs"))
        fix = " ".join(filter(None, map(given.undoing, dependants)))
        message = f"Megatron refuses {given.shown(_FULL)} with CUDA graphs of single layers. Use {fix}."
        yield error("recompute-with-cuda-graphs", message, given.key(_FULL), given.key(graphs))


def _fp8(given: Given) -> Iterator[Finding]:
    if not given.holds("fp8-format"):
        return
    if given.values.get("fp8-recipe", "delayed") != "delayed":
        yield from clashing(given, [Clash("fp8-param-gather", ("optimizer-cpu-offload",))])
    else:
        other_recipe = Needs("first-last-layers-bf16", ("fp8-recipe=tensorwise|blockwise",), "{}fp8-recipe=tensorwise")
        yield from unmet(given, [other_recipe])


def _experts(given: Given) -> Iterator[Finding]:
    if given.holds("num-experts"):
        # MoELayer.forward raises at the first update.
        yield from unmet(given, [Needs(_TENSOR, ("sequence-parallel",), "{}sequence-parallel=true")])
    elif given.run.model.architecture:
        tuning = re.compile(r"moe-(router|aux-loss|z-loss|token-dispatcher|expert-capacity)-")
        yield from idle(given, [Needs(name, ("num-experts",)) for name in filter(tuning.match, given.values)])


def _connections(given: Given) -> Iterator[Finding]:
    run, key = given.run, f"backend.variables.{_CONNECTIONS}"
    is_one = run.variables.get(_CONNECTIONS) == "1"
    if fsdp := next(filter(given.holds, _FSDP), None):
        if is_one:
            message = f"Megatron refuses {given.shown(fsdp)} with {_CONNECTIONS}=1. Use {key}=8."
            yield error("conflict", message, given.key(fsdp), key)
    elif not (is_one or given.holds("overlap-moe-expert-parallel-comm")):
        split = next(filter(given.holds, (_TENSOR, "context-parallel-size")), None)
        if split and not _BLACKWELL_OR_LATER.match(run.hardware.gpu or ""):
            message = f"Before Blackwell, Megatron refuses {given.shown(split)} without {_CONNECTIONS}=1. Use {key}=1."
            yield error("conflict", message, key, given.key(split))


def _other_optimiser(given: Given) -> Iterator[Finding]:
    if given.holds("optimizer=sgd"):
        for key in ("optim.adam_beta1", "optim.adam_beta2", "optim.adam_eps"):
            message = f"{key} has no effect with {given.shown('optimizer')}. Use {given.undoing('optimizer')}."
            yield note("no-effect", message, key, given.key("optimizer"))
