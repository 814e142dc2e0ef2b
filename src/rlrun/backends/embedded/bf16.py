"""Whether to compute in bf16. The trainer and the memory estimate both ask here."""

from __future__ import annotations

from rlrun.config.schema import Run
from rlrun.probe import machine

FEW_WEIGHTS = 5_000_000
"""Below this, a CPU spends longer converting numbers, or waiting for its threads, than computing."""


def is_chosen(run: Run, weight_count: int = FEW_WEIGHTS, *, gpu_has_it: bool = True) -> bool:
    """The defaults are for a caller that cannot tell: a model that is not tiny, and a recent GPU."""
    precision = run.own_native.get("precision", "auto")
    if precision != "auto":
        return bool(precision == "bf16")
    if run.hardware.device == "cuda":
        return gpu_has_it
    # Emulated, bf16 is several times slower than fp32.
    return run.hardware.device == "cpu" and weight_count >= FEW_WEIGHTS and machine.has_bf16()
