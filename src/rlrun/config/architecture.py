"""A model's shape, for trainers that cannot read it from the weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from rlrun.config.types import Count, Mark, Positive, Section, Share, Text


class Architecture(Section):
    """A transformer's shape."""

    family: Text
    """The `model_type` of a Hugging Face config."""
    layers: Count
    """Number of layers."""
    hidden_size: Count
    """Width of the residual stream."""
    ffn_hidden_size: Count
    """Width of the feed-forward layers."""
    attention_heads: Count
    """Query heads."""
    kv_heads: Count
    """Key and value heads."""
    head_dim: Count
    """Width of one head."""
    tied_embeddings: bool = False
    """Whether the output layer shares the input embedding."""
    vocab_size: Count | None = None
    """Rows of the embedding; null takes the tokenizer's size."""
    context_tokens: Count | None = None
    """The longest sequence that the model was made for."""
    norm_eps: Positive | None = None
    """Added to the denominator of each norm."""
    rope_base: Count | None = None
    """Base of the rotary position embedding's wavelengths."""
    rope_fraction: Share | None = None
    """The part of each head that is rotated; null for all of it."""
    llama3_rope_factor: Positive | None = None
    """How far Llama 3's rope scaling stretches the long wavelengths; null for no scaling."""
    experts: Count | None = None
    """Experts in each feed-forward layer; null for a dense model."""
    experts_per_token: Count | None = None
    """Experts that each token is sent to."""
    expert_ffn_hidden_size: Count | None = None
    """Width of one expert."""
    layer_pattern: Text | None = None
    """A hybrid's layers: `M` Mamba, `*` attention, `-` feed-forward."""
    mamba_state_dim: Count | None = None
    """Size of a Mamba layer's state."""
    undescribed: Text | None = None
    """What its config.json has that these keys cannot say. A trainer that builds from them refuses it."""
    parameters: Annotated[Count | None, Mark.BOOKKEEPING] = None
    """Number of weights. The memory estimate reads it only for a family whose layers it cannot count."""


_HF_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "ffn_hidden_size": ("intermediate_size", "n_inner", "ffn_dim", "d_ff"),
    "attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim", "attention_head_dim"),
    "tied_embeddings": ("tie_word_embeddings",),
    "vocab_size": ("vocab_size",),
    "context_tokens": ("max_position_embeddings", "n_positions"),
    "norm_eps": ("rms_norm_eps", "layer_norm_epsilon"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "experts_per_token": ("num_experts_per_tok",),
    "expert_ffn_hidden_size": ("moe_intermediate_size",),
    "layer_pattern": ("hybrid_override_pattern",),
    "mamba_state_dim": ("ssm_state_size",),
}
"""Each field's names in a config.json, where families and versions of transformers differ."""

_LAYER_SYMBOLS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-"}

_ASSUMED: Mapping[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "attn_output_gate": True,
    "mlp_hidden_act": "relu2",
    "mamba_head_dim": 64,
    "mamba_proj_bias": False,
    "n_groups": 8,
    "conv_kernel": 4,
}
"""Keys that no field carries, with the one value that a family's name stands for."""

_LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_SIZES = ("family", "layers", "hidden_size", "attention_heads", "kv_heads")


def from_hf_config(config: Mapping[str, Any]) -> Architecture | None:
    """Read the language model's shape from a Hugging Face config.json. Return None if it is not recognised."""
    try:
        text = _without_nulls(config) | _without_nulls(config.get("text_config") or {})
        # Older files have rope_theta at the top, beside rope_scaling.
        text |= _without_nulls(text.get("rope_scaling") or text.get("rope_parameters") or {})
        fields = _sizes(text) | _rope(text)
        undescribed = ", ".join(_undescribed(text, fields)) or None
        return Architecture(family=config["model_type"], undescribed=undescribed, **fields)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):  # The file can hold anything.
        return None


def differing_size(first: Architecture | None, second: Architecture | None) -> str | None:
    """Return the first size in which two shapes differ, or None if they agree or either is unknown."""
    if first is None or second is None:
        return None
    return next((name for name in _SIZES if getattr(first, name) != getattr(second, name)), None)


def _without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {field: config[name] for field, names in _HF_NAMES.items() for name in reversed(names) if name in config}
    if kinds := config.get("layers_block_type"):
        sizes |= {"layers": len(kinds), "layer_pattern": "".join(_LAYER_SYMBOLS.get(kind, "E") for kind in kinds)}
    if not sizes.get("experts") or "E" not in sizes.get("layer_pattern", "E"):
        sizes |= dict.fromkeys(("experts", "experts_per_token", "expert_ffn_hidden_size"))
    width, heads = sizes["hidden_size"], sizes["attention_heads"]
    return {"ffn_hidden_size": 4 * width, "kv_heads": heads, "head_dim": width // heads, "norm_eps": 1e-6} | sizes


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    fraction = config.get("partial_rotary_factor", 1)
    return {
        "rope_base": round(config["rope_theta"]) if "rope_theta" in config else None,
        "rope_fraction": None if fraction == 1 else fraction,
        "llama3_rope_factor": config["factor"] if _rope_type(config) == "llama3" else None,
    }


def _rope_type(config: Mapping[str, Any]) -> str:
    return str(config.get("rope_type", config.get("type", "default")))


def _undescribed(config: Mapping[str, Any], fields: Mapping[str, Any]) -> Iterator[str]:
    assumed = {**_ASSUMED, "rope_theta": fields["rope_base"]}
    if fields["llama3_rope_factor"]:
        assumed |= _LLAMA3_ROPE
    elif _rope_type(config) != "default":
        yield f"{_rope_type(config)} rope scaling"
    if pattern := fields.get("layer_pattern"):
        assumed["mamba_num_heads"] = 2 * fields["hidden_size"] // assumed["mamba_head_dim"]
        if "E" in pattern:
            yield "expert layers in a hybrid"
    yield from (f"{key}={config[key]}" for key, value in assumed.items() if config.get(key, value) != value)
    if fields["experts"] and not config.get("norm_topk_prob"):
        yield "norm_topk_prob=False"
    if "quantization_config" in config:
        yield "quantised weights"
