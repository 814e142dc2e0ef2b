"""Linear layers whose weights are laid out ahead of time for oneDNN, torch's bf16 matmul on a CPU.

Otherwise every matmul lays its weights out anew, which with the few rows of a decoding pass is a quarter of its time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

USUAL_ROWS = 32


class PackedWeights:
    """A second copy of a model's linear layers: kept for the frozen ones, and made at each use for the trained."""

    def __init__(self, model: torch.nn.Module) -> None:
        named = ((name, layer) for name, layer in model.named_modules() if type(layer) is torch.nn.Linear)
        self._layers: list[Any] = [layer for name, layer in named if ".lora_" not in name]
        self._frozen = {layer: _packed(layer) for layer in self._layers if not layer.weight.requires_grad}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Compute with the copy, which has no gradients."""
        try:
            for layer in self._layers:
                layer.forward = self._frozen.get(layer) or _packed(layer)
            yield
        finally:
            for layer in self._layers:
                vars(layer).pop("forward", None)


def _packed(layer: torch.nn.Linear) -> partial[Tensor]:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().bfloat16(), USUAL_ROWS)
    return partial(_linear, weight, None if layer.bias is None else layer.bias.detach().bfloat16())


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs.bfloat16(), weight, bias, "none", [], "")
    return outputs
