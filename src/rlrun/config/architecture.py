"""A model's shape, for trainers that cannot read it from the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rlrun.config.types import Count, Positive, Section, Share, Text


class Architecture(Section):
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
    parameters: Count | None = None
    """Number of weights, for the memory check."""


def from_hf_config(config: Mapping[str, Any]) -> Architecture | None:
    """The shape that a Hugging Face config.json describes; None if it does not describe one in the usual terms."""
    try:
        heads = config["num_attention_heads"]
        return Architecture(
            family=config["model_type"],
            layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            ffn_hidden_size=config["intermediate_size"],
            attention_heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            tied_embeddings=config.get("tie_word_embeddings", False),
        )
    except (KeyError, TypeError, ZeroDivisionError, ValidationError):
        return None
