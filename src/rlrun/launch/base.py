"""What every launcher provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from rlrun.config.schema import Run
from rlrun.probe.needs import Need
from rlrun.runtime.metrics import Row
from rlrun.runtime.state import Phase
from rlrun.store.job import Job


@dataclass(eq=False)
class Progress:
    """Where one job of a launch stands."""

    job: Job
    state: Phase = "pending"
    first_step: int = 0
    """The checkpoint that this launch found."""
    step: int = 0
    rows: list[Row] = field(default_factory=list)
    """Its metrics so far."""
    seconds: float = 0.0
    remark: str | None = None
    """Why it failed, waits, or needed no training."""


Watcher = Callable[[Progress], None]
"""Called whenever a job's state, step or remark changes."""


class Launcher(ABC):
    @abstractmethod
    def needs(self, run: Run) -> Iterable[Need]:
        """What must be on this machine."""

    @abstractmethod
    def launch(self, jobs: Sequence[Job], watcher: Watcher, *, fresh: bool) -> list[Progress]:
        """Freeze all the jobs, then run them. One's failure does not stop the others."""
