"""The `model` keys."""

from __future__ import annotations

from rlrun.config.architecture import Architecture
from rlrun.config.types import Count, CountOrZero, Positive, Section, Text


class Lora(Section):
    rank: CountOrZero = 0
    """Rank of the adapters on all linear layers; 0 trains every weight instead."""
    alpha: Positive = 16.0
    """The adapters' output is scaled by alpha / rank."""


class Parallel(Section):
    tensor: Count = 1
    """GPUs that share each layer."""
    pipeline: Count = 1
    """Stages that the layers are cut into."""
    context: Count = 1
    """GPUs that share each sequence."""
    expert: Count = 1
    """GPUs that share a layer's experts."""

    @property
    def gpus_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context


class Model(Section):
    name: Text
    """Which model this is: its entry in the site file, and part of the run's id."""
    path: Text | None = None
    """Hugging Face weights: a folder or a hub name."""
    megatron_checkpoint: Text | None = None
    """Weights in Megatron's format."""
    tokenizer: Text | None = None
    """The tokenizer, where it does not come with the weights."""
    from_scratch: bool = False
    """Start from random weights of this architecture, with the env's words as the vocabulary."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    lora: Lora = Lora()
    parallel: Parallel = Parallel()
    architecture: Architecture | None = None
