"""Whether a CPU should compute in bf16. The trainer and the memory estimate both ask here."""

from __future__ import annotations

from rlrun.config.schema import Run
from rlrun.memory.sizes import sizes_of
from rlrun.memory.usage import Layout
from rlrun.probe import machine

FEW_WEIGHTS = 5_000_000
"""Below this, a CPU spends longer converting numbers, or waiting for its threads, than computing."""


def suits_cpu(run: Run) -> bool:
    """Whether bf16 is the faster on this processor. Emulated, it is several times slower than fp32."""
    layout = Layout.of(run)
    is_small = layout is not None and sizes_of(layout.shape).parameters < FEW_WEIGHTS
    return not is_small and machine.has_bf16()
