"""What the embedded backend and its trainer agree on."""

from __future__ import annotations

from typing import Literal

from rlrun.config.types import Section
from rlrun.runtime.state import SaveMarker

MARKER = SaveMarker("checkpoints/latest")
MODEL_LINK = "model"
MAX_SAMPLING_ROUNDS = 10
"""Dynamic sampling would never end once a task is solved."""


class Options(Section):
    """The `native.embedded` keys."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the forward pass; `auto` is bf16 on a CUDA GPU that has it, and fp32 elsewhere."""
    share_prefixes: bool = True
    """Compute each distinct prefix once, on models that allow it."""
