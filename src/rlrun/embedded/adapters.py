"""LoRA. peft makes, saves and loads the adapters."""

from __future__ import annotations

from functools import partial
from typing import Any

import peft
import torch
from torch import Tensor

from rlrun.config.schema import Lora
from rlrun.findings import RlrunError, error


def with_adapters(model: torch.nn.Module, lora: Lora) -> Any:
    """Add adapters to every linear layer in place, and return peft's wrapper of the model."""
    # A Mamba layer hands its output projection's weights straight to a kernel, past any adapter.
    bypassed = [f"{name}.out_proj" for name, module in model.named_modules() if hasattr(module, "conv1d")]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules="all-linear",
        exclude_modules=bypassed or None,
    )
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as problem:
        message = f"peft cannot adapt {type(model).__name__}: {problem}"
        raise RlrunError(error("unsupported", message, "model.lora.rank", fix=["model.lora.rank=0"])) from problem
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is peft.tuners.lora.Linear]
    for layer in layers:
        down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
        layer.forward = partial(_forward, layer, down, up, layer.scaling["default"])
    return adapted


def _forward(layer: Any, down: Tensor, up: Tensor, scaling: float, inputs: Tensor) -> Tensor:
    """Run a LoRA layer. peft's own forward copies the input to fp32, and makes three more output-sized tensors."""
    rows = inputs.flatten(0, -2)
    outputs: Tensor = layer.base_layer(rows)
    if not layer.disable_adapters:
        outputs.addmm_(torch.nn.functional.linear(rows, down), up.to(outputs.dtype).T, alpha=scaling)
    return outputs.view(*inputs.shape[:-1], -1)
