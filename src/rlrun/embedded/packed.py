"""Linear layers whose weights are laid out ahead of time for oneDNN, torch's bf16 matmul on a CPU.

Otherwise every matmul lays its weights out anew, which with the few rows of a decoding pass is a quarter of its time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
from torch import Tensor

USUAL_ROWS = 32

Forward = Callable[[Tensor], Tensor]


class PackedWeights:
    """A second copy of a model's linear layers: kept for the frozen ones, and made at each use for the trained."""

    def __init__(self, model: torch.nn.Module) -> None:
        named = ((name, layer) for name, layer in model.named_modules() if type(layer) is torch.nn.Linear)
        self._plain: list[Any] = [layer for name, layer in named if ".lora_" not in name]
        self._adapted: list[Any] = [layer for layer in model.modules() if type(layer) is peft.tuners.lora.Linear]
        self._frozen = {layer: _packed(layer) for layer in self._plain if not layer.weight.requires_grad}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Compute with the copy, which has no gradients."""
        originals = {layer: layer.forward for layer in self._plain + self._adapted}
        try:
            for layer in self._plain:
                layer.forward = self._frozen.get(layer) or _packed(layer)
            for layer in self._adapted:
                down, up = layer.lora_A.default.weight, layer.lora_B.default.weight * layer.scaling["default"]
                layer.forward = partial(_adapted, layer.base_layer.forward, _laid_out(down), _laid_out(up))
            yield
        finally:
            for layer, forward in originals.items():
                layer.forward = forward


def _laid_out(weight: Tensor) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().bfloat16(), USUAL_ROWS)


def _packed(layer: torch.nn.Linear) -> Forward:
    return partial(_linear, _laid_out(layer.weight), None if layer.bias is None else layer.bias.detach().bfloat16())


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.bfloat16(), weight, bias, "none", [], "")


def _adapted(base: Forward, down: Tensor, up: Tensor, inputs: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise.binary(_linear(down, None, inputs), base(inputs), up, None, "add")
