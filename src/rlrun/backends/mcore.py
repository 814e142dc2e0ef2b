"""Megatron-Core's model flags, which Megatron-RL and slime share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rlrun.backends.mapping import Setting
from rlrun.config.schema import Run
from rlrun.config.types import NativeValue

SHAPE_RENAMES = {
    "hidden-size": "hidden_size",
    "ffn-hidden-size": "ffn_hidden_size",
    "num-attention-heads": "attention_heads",
    "num-query-groups": "kv_heads",
    "kv-channels": "head_dim",
    "hybrid-layer-pattern": "layer_pattern",
    "mamba-state-dim": "mamba_state_dim",
}

FAMILIES: Mapping[str, Mapping[str, NativeValue]] = {
    "nemotron_h": {
        "spec": ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
        "position-embedding-type": "none",
        "normalization": "RMSNorm",
        "squared-relu": True,
        "disable-bias-linear": True,
    }
}
"""What a family implies beyond its sizes."""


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
    yield from (from_field(name, value, "family") for name, value in FAMILIES.get(shape.family, {}).items())
