"""What every launcher provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlrun.backends.base import Command
from rlrun.config.schema import Run
from rlrun.findings import Finding
from rlrun.probe.hub import Cache
from rlrun.probe.needs import Need
from rlrun.runtime.state import Submission
from rlrun.store.job import Job


class Launcher(ABC):
    """A way to start runs: what it needs, what it refuses, and what a dry run shows of it."""

    own_keys: tuple[str, ...] = ()
    """The `launcher.*` keys that no other launcher reads."""

    @abstractmethod
    def needs(self, run: Run) -> Iterable[Need]:
        """Return what must be on this machine."""

    def check(self, run: Run, command: Command) -> Iterable[Finding]:
        return ()

    def uses_cache(self, job: Job, cache: Cache) -> bool:
        """Return whether the job's nodes would find what this machine downloads."""
        return True

    def preview(self, jobs: Sequence[Job]) -> list[str]:
        """Return what a dry run shows of the launch."""
        return []


@dataclass(frozen=True)
class Batch:
    """Runs that go to a scheduler in one call."""

    jobs: Sequence[Job]
    submissions: Sequence[Submission]
    send: Callable[[], Sequence[str]]
    """Returns the scheduler's id for each run, or for as many of the first as its queue has room for."""
    remark: str | None = None


@dataclass(frozen=True)
class JobStatus:
    """What a scheduler says of a job."""

    phase: Literal["pending", "running", "cancelled", "ended", "gone", "unreachable"]
    detail: str = ""
    job_id: str | None = None


class Scheduler(Launcher):
    """A launcher that hands runs to a cluster, where they outlive this process."""

    title: str

    @abstractmethod
    def batches(self, jobs: Sequence[Job]) -> list[Batch]:
        """Group jobs, none of them frozen yet, into batches. Raise if the cluster would not accept them."""

    @abstractmethod
    def inherits_environment(self, run: Run) -> bool:
        """Return whether the job gets the submitter's variables, and so its secrets."""

    @abstractmethod
    def query(self, submissions: Sequence[Submission]) -> list[JobStatus]: ...

    @abstractmethod
    def cancel(self, submissions: Mapping[Path, Submission]) -> None:
        """Cancel these jobs, given by run folder. The folders already ask their supervisors to stop."""

    def run_after(self, job_ids: Sequence[str], like: Job, command: Sequence[str], log: Path) -> bool:
        """Have the cluster run a command of rlrun's once these jobs have ended. Return False if it cannot."""
        return False
