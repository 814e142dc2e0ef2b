"""Whether a run that reached its end ever had anything to learn from."""

from __future__ import annotations

from pathlib import Path

from rlrun.runtime import metrics
from rlrun.runtime.state import Phase

_SMOKE_TEST_STEPS = 4


def ending(run_dir: Path) -> tuple[Phase, str | None]:
    """A few steps may lack a gradient by chance, and are mostly a test of the set-up."""
    rows = [row for row in metrics.read_rows(run_dir) if row["step"] > 0]

    def is_always_zero(metric: str) -> bool:
        return {row[metric] for row in rows if metric in row} == {0}

    if is_always_zero("reward"):
        cause = "the reward was 0 at every step"
    elif is_always_zero("grad_norm"):
        cause = "all samples of each prompt had the same reward"
    else:
        return "done", None
    reason = f"it learnt nothing, as no step had a gradient from the reward: {cause}. Check env.reward and the limits"
    return "failed" if len(rows) > _SMOKE_TEST_STEPS else "done", reason
