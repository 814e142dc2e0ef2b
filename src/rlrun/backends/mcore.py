"""Megatron-Core's flags and rules, which Megatron-RL and slime share."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

from rlrun.backends.mapping import Setting, renamed
from rlrun.config.architecture import Architecture
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue
from rlrun.findings import Finding, error, note

MAMBA_GROUPS = 8
BUILT_ROPE_FACTOR = 8
UNEVEN_STAGES = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")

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


def training_settings(run: Run) -> Iterator[Setting]:
    """The optimiser, the layout and the ways to save memory."""
    yield from renamed(run, TRAINING_RENAMES)
    if run.optim.offload:
        yield Setting("use-precision-aware-optimizer", True, ("optim.offload",))
    if run.model.recompute:
        yield Setting("recompute-granularity", "full", ("model.recompute",))
        yield Setting("recompute-method", "uniform", ("model.recompute",))
        yield Setting("recompute-num-layers", 1, ("model.recompute",))


def shape_settings(run: Run) -> Iterator[Setting]:
    shape = run.model.architecture
    if shape is None:
        return

    def from_field(name: str, value: NativeValue | None, field: str) -> Setting:
        return Setting(name, value, (f"model.architecture.{field}",))

    # Megatron counts a hybrid's layers itself.
    yield from_field("num-layers", None if shape.layer_pattern else shape.layers, "layers")
    yield from (from_field(name, getattr(shape, field), field) for name, field in SHAPE_RENAMES.items())
    yield from_field("group-query-attention", True, "kv_heads")
    yield from_field("untie-embeddings-and-output-weights", not shape.tied_embeddings, "tied_embeddings")
    yield from_field("use-rope-scaling", shape.llama3_rope_factor is not None, "llama3_rope_factor")
    yield from (from_field(name, value, "family") for name, value in FAMILIES.get(shape.family, {}).items())


def data_parallel(run: Run) -> int | None:
    """The number of replicas, or None if the training GPUs do not make whole ones."""
    replicas, spare = divmod(run.training_gpus, run.model.parallel.gpus_per_replica)
    return None if spare or replicas < 1 else replicas


def check_model(run: Run, families: Collection[str], title: str) -> Iterator[Finding]:
    """Whether the framework `title`, which has these families, can build the model and split it over the GPUs."""
    yield from _buildable(run, families, title)
    yield from _replicas(run)
    if shape := run.model.architecture:
        yield from _rope_scaling(shape, title)
        yield from check_tensor_split(run, shape, "model.parallel.tensor")
        yield from _pipeline_split(run, shape)
        yield from _expert_split(run, shape)


def check_warmup(run: Run, steps: int) -> Iterator[Finding]:
    if run.optim.warmup_steps >= steps > 0:
        message = (
            f"optim.warmup_steps={run.optim.warmup_steps} must be less than the run's {steps} steps, or Megatron "
            f"fails at start-up. Try optim.warmup_steps={steps // 10}."
        )
        yield error("warmup-too-long", message, "optim.warmup_steps", "run.steps")


def _buildable(run: Run, families: Collection[str], title: str) -> Iterator[Finding]:
    shape = run.model.architecture
    fix = "Use backend=verl, backend=skyrl or backend=embedded, which build it from its config.json."
    if shape is None or shape.family not in families:
        has = (
            f"is of the family {shape.family}"
            if shape
            else "has no model.architecture, and no config.json on this machine gives one"
        )
        message = (
            f"{title} builds a model from flags, which rlrun knows for the families {', '.join(families)}; "
            f"model={run.model.name} {has}."
        )
        yield error("unknown-family", f"{message} {fix}" if run.model.path else message, "model.architecture.family")
    elif shape.undescribed:
        message = f"{title} builds a model from flags, and rlrun has none for this one's {shape.undescribed}. {fix}"
        yield error("unknown-architecture", message, "model.architecture.undescribed")


def _rope_scaling(shape: Architecture, title: str) -> Iterator[Finding]:
    if shape.llama3_rope_factor not in (None, BUILT_ROPE_FACTOR):
        message = (
            f"The model's rope scaling has a factor of {shape.llama3_rope_factor:g}. {title} parses "
            f"--rope-scaling-factor, but the source that was read builds the model with {BUILT_ROPE_FACTOR}, so "
            "distant positions are encoded differently. Check that yours passes it to GPTModel."
        )
        yield note("rope-scaling-differs", message, "model.architecture.llama3_rope_factor")


def _replicas(run: Run) -> Iterator[Finding]:
    parallel = run.model.parallel
    if data_parallel(run) is None and run.training_gpus > 0:
        message = (
            f"Tensor {parallel.tensor} x pipeline {parallel.pipeline} x context {parallel.context} = "
            f"{parallel.gpus_per_replica} GPUs a replica does not divide the run's {run.training_gpus} that train. "
            "Change model.parallel.* or the hardware."
        )
        yield _not_divisible(message, "model.parallel.tensor", "hardware.nodes", "hardware.gpus_per_node")


def check_tensor_split(run: Run, shape: Architecture, key: str) -> Iterator[Finding]:
    """Whether as many GPUs as `key` holds can share each layer."""
    tensor = run.value(key)
    mamba_groups = (_native_count(run, "mamba-num-groups") or MAMBA_GROUPS) if shape.layer_pattern else 0
    split = math.gcd(shape.attention_heads, mamba_groups)

    def fits(size: int) -> bool:
        return split % size == 0 and (shape.kv_heads % size == 0 or size % shape.kv_heads == 0)

    if not fits(tensor):
        message = (
            f"{key}={tensor} must divide {split}, to split the model's heads and groups, and divide "
            f"or be a multiple of its {shape.kv_heads} key and value heads. "
            f"Try {key}={max(filter(fits, range(1, min(tensor, split) + 1)))}."
        )
        yield _not_divisible(message, key)


def _pipeline_split(run: Run, shape: Architecture) -> Iterator[Finding]:
    stages = run.model.parallel.pipeline
    if "|" in (shape.layer_pattern or ""):  # The pattern marks the stages itself.
        return
    ends = {f"native.{run.backend.name}.{name}": size for name in UNEVEN_STAGES if (size := _native_count(run, name))}
    layers_left, stages_left = shape.layers - sum(ends.values()), stages - len(ends)
    fits = layers_left > 0 and layers_left % stages_left == 0 if stages_left > 0 else layers_left == stages_left == 0
    if ends and (stages == 1 or not fits):
        given = " and ".join(f"{key}={size}" for key, size in ends.items())
        message = (
            f"With {given}, the model's {shape.layers} layers cannot be cut into model.parallel.pipeline={stages} "
            f"stages whose others are equal. Change those, or add {' '.join(f'~{key}' for key in ends)}."
        )
        yield _not_divisible(message, "model.parallel.pipeline", *ends)
    elif not fits:
        message = (
            f"model.parallel.pipeline={stages} does not divide the model's {shape.layers} layers. "
            f"Try model.parallel.pipeline={math.gcd(shape.layers, stages)}."
        )
        yield _not_divisible(message, "model.parallel.pipeline")


def _expert_split(run: Run, shape: Architecture) -> Iterator[Finding]:
    parallel, key = run.model.parallel, "model.parallel.expert"
    if shape.experts is None:
        if parallel.expert > 1:
            yield _not_divisible(f"{key} is {parallel.expert}, but the model has no experts. Use {key}=1.", key)
        return
    tensor = _native_count(run, "expert-tensor-parallel-size") or parallel.tensor
    room, spare = divmod(run.training_gpus, tensor * parallel.pipeline)
    if data_parallel(run) and (spare or room % parallel.expert or shape.experts % parallel.expert):
        message = (
            f"{key}={parallel.expert} must divide the model's {shape.experts} experts, and expert tensor {tensor} x "
            f"expert {parallel.expert} x pipeline {parallel.pipeline} must divide the {run.training_gpus} GPUs that "
            f"train. Try {key}={math.gcd(shape.experts, room)}."
        )
        yield _not_divisible(message, key, "hardware.nodes")


def _native_count(run: Run, name: str) -> int | None:
    value = run.own_native.get(name)
    return value if type(value) is int and value > 0 else None


def _not_divisible(message: str, *keys: str) -> Finding:
    return error("layout-not-divisible", message, *keys)
