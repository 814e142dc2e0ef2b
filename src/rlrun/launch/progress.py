"""The progress of a launch's jobs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rlrun.runtime import metrics
from rlrun.runtime.state import Phase
from rlrun.store.job import Job


@dataclass(eq=False)
class Progress:
    """One job's state, step and metrics during a launch."""

    job: Job
    state: Phase = "pending"
    first_step: int = 0
    """The checkpoint that this launch found."""
    step: int = 0
    rows: list[metrics.Row] = field(default_factory=list)
    """Its metrics so far."""
    seconds: float = 0.0
    remark: str | None = None
    """Why it failed, waits, or needed no training."""
    caveat: str | None = None
    """What is wrong with a run that is done."""
    job_id: str | None = None
    """The scheduler's id for it."""
    awaits_room: bool = False
    """Whether it was left out because the scheduler's queue takes no more of this user's jobs."""
    _metrics_seen: tuple[int, int] | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows if metric in row]

    def start_from_checkpoint(self) -> None:
        """Begin at the saved step. Until the trainer writes, the metrics hold an earlier attempt's unsaved steps."""
        saved = self._saved()
        self.first_step = self.step = min(saved, self.job.facts.steps or saved)
        self._metrics_seen = self._metrics_version()
        self.rows = [row for row in metrics.read_rows(self.job.directory) if saved and row["step"] <= self.step]

    def skip(self) -> None:
        self.start_from_checkpoint()
        if not self.step:  # It only evaluated, or its checkpoints have been removed.
            self.first_step = self.step = self.job.facts.steps
            self.rows = [row for row in metrics.read_rows(self.job.directory) if row["step"] <= (self.step or math.inf)]
        further = f", up to step {self._saved()}" if self._saved() > self.step else ""
        self.state, self.remark = "done", f"already trained{further}"

    def refresh(self) -> bool:
        """Read the folder's metrics and checkpoint, and return whether they have changed."""
        before = self.step, len(self.rows)
        if (version := self._metrics_version()) != self._metrics_seen:
            self._metrics_seen, self.rows = version, metrics.read_rows(self.job.directory)
        self.step = int(self.rows[-1]["step"]) if self.rows else self._saved()
        return before != (self.step, len(self.rows))

    def _saved(self) -> int:
        return self.job.command.marker.saved_step(self.job.directory)

    def _metrics_version(self) -> tuple[int, int] | None:
        try:
            file = (self.job.directory / metrics.METRICS_FILE).stat()
        except OSError:
            return None
        return file.st_ino, file.st_size


Watcher = Callable[[Progress], None]
"""Called whenever a job's state, step or remark changes."""
