"""Converting weights: for `rlrun export`, and for a run to start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

WeightsKey = Literal["model.path", "model.megatron_checkpoint"]
"""A format of weights, by the key that names a folder of them."""


@dataclass(frozen=True)
class Export:
    """What a converter is asked for."""

    run_dir: Path
    checkpoint: Path
    """One whole checkpoint's folder. It may be a copy, without the layout's `optimizer` files. It is only read."""
    target: Path
    """Does not exist yet. The converter writes config.json, the weights and the tokenizer there."""
    merge_lora: bool = True
    """False asks for only the adapters of a LoRA run, as peft saves them."""


@dataclass(frozen=True)
class Converter:
    """A command for the backend's interpreter. rlrun puts it in the backend's container, if it has one."""

    runner: Sequence[str]
    entrypoint: str | Path
    """A Path is a script of rlrun's, which is copied to where a container can see it."""
    args: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    directory: str | None = None
    """To start in; None for a scratch folder."""
