"""A run's true state, from its folder and its scheduler; its progress during a launch; and cancelling it."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

from rlrun.launch.base import JobStatus, Scheduler
from rlrun.launch.registry import SCHEDULERS
from rlrun.runtime import metrics
from rlrun.runtime.state import (
    CANCEL_FILE,
    SILENT_SECONDS,
    Phase,
    State,
    Stopper,
    Submission,
    read_state,
    read_submission,
    seconds_of_silence,
)
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import has_reached_its_end
from rlrun.store.job import Job
from rlrun.store.submissions import is_being_submitted, writing_to

CANCEL_TIMEOUT_SECONDS = 60.0
Watcher = Callable[["Progress"], None]
"""Called whenever a job's state, step or remark changes."""


def states(folders: Sequence[RunFolder]) -> list[State]:
    """Return each run's state. Each scheduler is queried once, and only for runs that have not recorded their end."""
    found = {folder: folder.state() for folder in folders}
    live = {folder: read_submission(folder.path) for folder, state in found.items() if state.is_live}
    submitted = {folder: submission for folder, submission in live.items() if submission}
    for name, scheduler in SCHEDULERS.items():
        if own := {folder: submission for folder, submission in submitted.items() if submission.launcher == name}:
            for folder, status in zip(own, scheduler.query(list(own.values())), strict=True):
                found[folder] = _next_state(folder, own[folder], scheduler, status)
    return [found[folder] for folder in folders]


def cancel(folders: Sequence[RunFolder], *, with_their_sweep: Container[RunFolder] = ()) -> list[RunFolder]:
    """Cancel runs, wait a while for them to stop, and return those that have not."""
    found = zip(folders, states(folders), strict=True)
    live = {folder: state for folder, state in found if state.is_live or state.is_waiting}
    submissions = {folder: read_submission(folder.path) for folder in live}
    try:
        for folder in live:
            with writing_to(folder.path):
                (folder.path / CANCEL_FILE).write_text("sweep" if folder in with_their_sweep else "")
    finally:  # A full disk must not keep a job on its GPUs.
        for name, scheduler in SCHEDULERS.items():
            if own := {folder.path: each for folder, each in submissions.items() if each and each.launcher == name}:
                scheduler.cancel(own)
    for folder, state in live.items():
        if state.state == "pending" or state.is_waiting:
            folder.settle(replace(state, state="cancelled", reason=None), submissions[folder])
    waiting, deadline = list(live), time.monotonic() + CANCEL_TIMEOUT_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.5)
        stopping = zip(waiting, states(waiting), strict=True)
        waiting = [folder for folder, state in stopping if state.is_live or folder.is_owned()]
    return waiting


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
    stopped_by: Stopper | None = None
    is_interrupted: bool = False
    """Whether a signal to this process kept it from being followed to its end."""
    is_detached: bool = False
    _metrics_seen: tuple[int, int, int] | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def is_waiting(self) -> bool:
        """Whether it is stopped only until its halving's next round."""
        return self.stopped_by == "round"

    @property
    def is_left_running(self) -> bool:
        """Whether it goes on once this process has ended."""
        if self.is_detached:
            return self.is_live or self.is_waiting
        return self.is_live and self.job.run.launcher.name in SCHEDULERS

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows if metric in row]

    def take(self, state: State) -> None:
        self.state, self.stopped_by = state.state, state.stopped_by
        self.remark, self.caveat = (None, state.reason) if state.state == "done" else (state.reason, None)

    def renewed(self, job: Job) -> Progress:
        """Make it pending again, for another round."""
        self.job, self.awaits_room = job, False
        self.take(State())
        return self

    def start_from_checkpoint(self) -> None:
        """Begin at the saved step. Until the trainer writes, the metrics hold an earlier attempt's unsaved steps."""
        saved = self._saved()
        self.first_step = self.step = min(saved, self.job.facts.steps or saved)
        self._metrics_seen = metrics.version(self.job.directory)
        self.rows = [row for row in metrics.read_rows(self.job.directory) if saved and row["step"] <= self.step]

    def skip(self) -> None:
        self.start_from_checkpoint()
        if not has_reached_its_end(self.job):
            self.take(read_state(self.job.directory))
            self._metrics_seen = None
            self.refresh()
            return
        if not self.step:  # It only evaluated, or its checkpoints have been removed.
            self.first_step = self.step = self.job.facts.steps
            self.rows = [row for row in metrics.read_rows(self.job.directory) if row["step"] <= (self.step or math.inf)]
        further = f", up to step {self._saved()}" if self._saved() > self.step else ""
        self.state, self.remark = "done", f"already trained{further}"

    def refresh(self) -> bool:
        """Read the folder's metrics and checkpoint, and return whether they have changed."""
        before = self.step, len(self.rows)
        if (version := metrics.version(self.job.directory)) != self._metrics_seen:
            self._metrics_seen, self.rows = version, metrics.read_rows(self.job.directory)
        self.step = int(self.rows[-1]["step"]) if self.rows else self._saved()
        return before != (self.step, len(self.rows))

    def _saved(self) -> int:
        return self.job.command.marker.saved_step(self.job.directory)


def _next_state(folder: RunFolder, submission: Submission, scheduler: Scheduler, status: JobStatus) -> State:
    with contextlib.suppress(OSError):
        os.listdir(folder.path)  # This refreshes NFS's cache.
    state, job = read_state(folder.path), f"{scheduler.title} job {status.job_id or submission.job_id or ''}".strip()
    if not state.is_live or read_submission(folder.path) != submission:
        return state  # It ended, or was submitted, while the scheduler was asked.
    silence = seconds_of_silence(folder.path) if state.state == "running" else 0
    silent = f"no heartbeat for {silence / 60:.0f} min" if silence > SILENT_SECONDS else None
    if status.phase == "running":
        return replace(state, reason=silent or state.reason)
    if status.phase == "pending":
        return replace(state, state="pending", reason="; ".join(filter(None, [state.reason, status.detail])) or None)
    if folder.is_asked_to_cancel():
        return replace(state, state="cancelled", reason=None)
    if status.phase == "unreachable":
        reason = "; ".join(filter(None, [silent, status.detail]))
        return replace(state, state="failed" if silent else state.state, reason=reason)
    if status.phase == "gone":
        if submission.job_id is not None:
            folder.forget_secrets()
            return replace(state, state="failed", reason=f"{job} is gone, and recorded no result")
        if is_being_submitted(folder.path.parent):
            return replace(state, reason="being submitted")
        return replace(state, state="failed", reason="its submission was cut short")
    if status.phase == "cancelled":
        ending = replace(state, state="cancelled", reason=None)
    else:
        ending = replace(state, state="failed", reason=f"{job} {status.detail}")
    folder.settle(ending, submission)  # Without accounting, SLURM forgets a job in five minutes.
    return ending
