"""The `model` keys."""

from __future__ import annotations

from typing import Annotated

from rlrun.config.architecture import Architecture
from rlrun.config.types import Count, CountOrZero, Mark, Positive, Section, Text


class Lora(Section):
    """Low-rank adapters."""

    rank: CountOrZero = 0
    """Rank of the adapters on all linear layers; 0 trains every weight instead."""
    alpha: Positive = 16.0
    """The adapters' output is scaled by alpha / rank."""


class Parallel(Section):
    """How one replica of the model is split over GPUs."""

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
    """The policy: its weights, its shape and how it is trained."""

    name: Annotated[Text, Mark.NO_CELL]
    """Which model this is: its entry in the site file, and part of the run's id."""
    path: Annotated[Text | None, Mark.NO_CELL | Mark.PATH_OR_NAME] = None
    """Hugging Face weights: a folder or a hub name."""
    megatron_checkpoint: Annotated[Text | None, Mark.NO_CELL | Mark.PATH] = None
    """Weights in Megatron's format."""
    tokenizer: Annotated[Text | None, Mark.NO_CELL | Mark.PATH_OR_NAME] = None
    """The tokenizer, where it does not come with the weights."""
    from_scratch: Annotated[bool, Mark.NO_CELL] = False
    """Start from random weights of this architecture, with the env's words as the vocabulary."""
    recompute: Annotated[bool, Mark.MEMORY_ONLY] = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    lora: Lora = Lora()
    parallel: Annotated[Parallel, Mark.NO_MATHS] = Parallel()
    architecture: Annotated[Architecture | None, Mark.NO_CELL] = None
