"""What a run has cost, over all its attempts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rlrun.config.schema import Run
from rlrun.runtime import metrics
from rlrun.runtime.duration import HOUR
from rlrun.runtime.state import State, read_state, seconds_held


class Spending(NamedTuple):
    """A run's cost so far, with start-ups and with the steps that it lost and trained again."""

    gpu_hours: float | None = None
    """None if no supervisor has counted them."""
    samples: int = 0
    """Those that were drawn for training."""

    @classmethod
    def of(cls, run_dir: Path, run: Run, rows: Sequence[metrics.Row], state: State) -> Spending:
        lost: dict[bytes, metrics.Row | None] = {}
        for file in run_dir.glob("logs/*.retrained.jsonl"):
            with contextlib.suppress(OSError):
                lost |= {line: metrics.parse(line) for line in file.read_bytes().splitlines()}
        # An attempt that ends at once leaves the rows that it set aside.
        drawn = [*rows, *(row for row in lost.values() if row and not ("seconds" in row and row in rows))]
        held = seconds_held(run_dir, replace(read_state(run_dir), state=state.state))
        hours = None if held is None else held * run.hardware.gpus / HOUR
        return cls(hours, sum(samples_in(row, run) for row in drawn))


def samples_in(row: metrics.Row, run: Run) -> int:
    """Count a step's samples. Where the trainer shows rlrun none, those that dynamic sampling dropped are missed."""
    logged = row.get("samples")
    return logged if type(logged) is int else run.algorithm.samples_per_step * (row["step"] > 0)
