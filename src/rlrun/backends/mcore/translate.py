"""A Run's model, optimiser and layout as Megatron-Core's flags."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache

from rlrun.backends.base import Setting
from rlrun.backends.mapping import renamed
from rlrun.config.architecture import Architecture
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue

DISTRIBUTED = "torch_dist"
TRAINING_RENAMES = {
    "lr": "optim.lr",
    "lr-decay-style": "optim.schedule",
    "weight-decay": "optim.weight_decay",
    "adam-beta1": "optim.adam_beta1",
    "adam-beta2": "optim.adam_beta2",
    "adam-eps": "optim.adam_eps",
    "optimizer-cpu-offload": "optim.offload",
    "tensor-model-parallel-size": "model.parallel.tensor",
    "pipeline-model-parallel-size": "model.parallel.pipeline",
    "context-parallel-size": "model.parallel.context",
    "expert-model-parallel-size": "model.parallel.expert",
    "seed": "run.seed",
}

SHAPE_RENAMES = {
    "hidden-size": "hidden_size",
    "ffn-hidden-size": "ffn_hidden_size",
    "num-attention-heads": "attention_heads",
    "num-query-groups": "kv_heads",
    "kv-channels": "head_dim",
    "vocab-size": "vocab_size",
    "norm-epsilon": "norm_eps",
    "rotary-base": "rope_base",
    "rotary-percent": "rope_fraction",
    "rope-scaling-factor": "llama3_rope_factor",
    "num-experts": "experts",
    "moe-router-topk": "experts_per_token",
    "moe-ffn-hidden-size": "expert_ffn_hidden_size",
    "hybrid-layer-pattern": "layer_pattern",
    "mamba-state-dim": "mamba_state_dim",
}

_LLAMA: Mapping[str, NativeValue] = {
    "position-embedding-type": "rope",
    "normalization": "RMSNorm",
    "swiglu": True,
    "disable-bias-linear": True,
}
_QWEN3 = {**_LLAMA, "qk-layernorm": True}

FAMILIES: Mapping[str, Mapping[str, NativeValue]] = {
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, "add-qkv-bias": True},
    "qwen3": _QWEN3,
    "qwen3_moe": {
        **_QWEN3,
        "moe-router-score-function": "softmax",
        "moe-router-dtype": "fp32",
        "moe-aux-loss-coeff": 0.0,  # The loss is the Run's alone.
        "moe-token-dispatcher-type": "alltoall",
        "moe-grouped-gemm": True,
    },
    # Only slime has this spec. It reads the Gated DeltaNet layers' sizes from config.json.
    "qwen3_5": {
        "spec": ["slime_plugins.models.qwen3_5", "get_qwen3_5_spec"],
        **_QWEN3,
        "use-gated-attention": True,
        "attention-output-gate": True,
        "apply-layernorm-1p": True,
    },
    "nemotron_h": {
        "spec": ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
        "position-embedding-type": "none",
        "normalization": "RMSNorm",
        "squared-relu": True,
        "disable-bias-linear": True,
    },
}
"""What a family implies beyond its sizes."""


def checkpoint_format(run: Run) -> str:
    return str(run.native_args.get("ckpt-format") or DISTRIBUTED)


def training_settings(run: Run) -> Iterator[Setting]:
    """Write the optimiser, the layout and the ways to save memory."""
    yield from renamed(run, TRAINING_RENAMES)
    if run.optim.offload:
        yield Setting("use-precision-aware-optimizer", True, ("optim.offload",))
    if run.model.recompute:
        yield Setting("recompute-granularity", "full", ("model.recompute",))
        yield Setting("recompute-method", "uniform", ("model.recompute",))
        yield Setting("recompute-num-layers", 1, ("model.recompute",))


def shape_settings(run: Run) -> Iterator[Setting]:
    shape = run.model.architecture
    return iter(_shape_settings(shape, bool(run.native_args.get("multi-latent-attention"))) if shape else ())


@lru_cache(maxsize=64)  # The points of a sweep mostly share their model.
def _shape_settings(shape: Architecture, has_latent_attention: bool) -> tuple[Setting, ...]:
    def from_field(name: str, value: NativeValue | None, field: str) -> Setting:
        return Setting(name, value, (f"model.architecture.{field}",))

    return (
        # Megatron counts a hybrid's layers itself.
        from_field("num-layers", None if shape.layer_pattern else shape.layers, "layers"),
        *(from_field(name, getattr(shape, field), field) for name, field in SHAPE_RENAMES.items()),
        from_field("group-query-attention", not has_latent_attention, "kv_heads"),
        from_field("untie-embeddings-and-output-weights", not shape.tied_embeddings, "tied_embeddings"),
        from_field("use-rope-scaling", shape.llama3_rope_factor is not None, "llama3_rope_factor"),
        *(from_field(name, value, "family") for name, value in FAMILIES.get(shape.family, {}).items()),
    )
