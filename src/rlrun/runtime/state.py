"""A run's state, its progress and the cluster job that may train it, as files in its folder."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from .files import write_atomically

Phase = Literal["pending", "running", "done", "failed", "cancelled", "stopped"]
Stopper = Literal["rule", "budget", "halving", "round", "halt"]
"""What has stopped a run. With `round` its halving has yet to decide, and with `halt` it could not."""

STATE_FILE = "state.json"
LOCK_FILE = "lock"
CANCEL_FILE = "cancel"
"""Asks whoever has the run, on whichever machine, to stop. It is empty unless a whole sweep was cancelled."""
HEARTBEAT_SECONDS = 30
"""How often a supervisor writes the state file."""
SILENT_SECONDS = 300
"""After this long without a sign of life, a process or a folder is taken to be gone."""
SUBMISSION_FILE = "submission.json"


@dataclass(frozen=True)
class State:
    """`state.json`: a run's phase, and its attempts so far."""

    state: Phase = "pending"
    attempt: int = 0
    """How many times the trainer has been started; it names the log."""
    reason: str | None = None
    """Why the run failed or was stopped, or what it waits for."""
    from_step: int = 0
    """The checkpoint that the latest attempt began from."""
    tries: int = 0
    """How many attempts in a row have begun from it."""
    save_every: int | None = None
    """What the supervisor has put in the place of `run.save_every`, which did not fit an allocation."""
    seconds: float | None = None
    """How long supervisors have held the run, in all. None if none has counted."""
    stopped_by: Stopper | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def is_waiting(self) -> bool:
        return self.stopped_by == "round"


def read_state(run_dir: Path) -> State:
    try:
        saved = json.loads((run_dir / STATE_FILE).read_bytes())
        tries = saved["from_step"], saved["tries"]
        later = saved.get("save_every"), saved.get("seconds"), saved.get("stopped_by")
        return State(saved["state"], saved["attempt"], saved["reason"], *tries, *later)
    except (OSError, ValueError, LookupError, TypeError):
        # Checkpoints, not this file, say how far a run is, so losing it loses no training.
        return State(attempt=len(list(run_dir.glob("logs/*.log"))))


def write_state(run_dir: Path, state: State) -> None:
    updated = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    write_atomically(run_dir / STATE_FILE, json.dumps({**asdict(state), "updated": updated}) + "\n")


def seconds_of_silence(run_dir: Path) -> float:
    try:
        return time.time() - (run_dir / STATE_FILE).stat().st_mtime
    except OSError:
        return 0.0


def seconds_held(run_dir: Path, state: State) -> float | None:
    """Return how long supervisors have held the run, up to now or to the last heartbeat of one that was killed."""
    if state.seconds is None:
        return None if state.attempt else 0.0
    since = min(max(seconds_of_silence(run_dir), 0), HEARTBEAT_SECONDS) if state.state == "running" else 0
    return state.seconds + since


def break_stale_lock(run_dir: Path) -> None:
    """Remove the lock of a run whose last job is over. On a network file system it can outlive a dead node."""
    if seconds_of_silence(run_dir) > SILENT_SECONDS:
        (run_dir / LOCK_FILE).unlink(missing_ok=True)


def log_path(run_dir: Path, attempt: int) -> Path:
    return run_dir / "logs" / f"attempt-{attempt:03d}.log"


@dataclass(frozen=True)
class SaveMarker:
    """The file in which a trainer records its newest whole checkpoint, as a number."""

    file: str
    """Relative to the run folder."""
    units_per_step: int = 1
    """How much the number grows in one rollout."""
    offset: int = 0
    """Added to the number: 1 for a trainer that counts from 0."""

    def saved_step(self, run_dir: Path) -> int:
        try:
            return (int((run_dir / self.file).read_text()) + self.offset) // self.units_per_step
        except (OSError, ValueError):
            return 0

    def rewind(self, run_dir: Path, step: int) -> None:
        if step:
            write_atomically(run_dir / self.file, str(step * self.units_per_step - self.offset))
        else:
            (run_dir / self.file).unlink()


@dataclass(frozen=True)
class Submission:
    """`submission.json`: the one cluster job that may train a run.

    It is written before the job is submitted, and the job carries the same ticket. So a job whose submitter was killed
    can be found again, and one that was superseded exits.
    """

    launcher: str
    ticket: str
    cluster: str
    """SLURM's name for the cluster, or the address of Ray's."""
    user: str
    task: int | None = None
    """Its index in a SLURM array."""
    job_id: str | None = None
    """Known once the scheduler has answered."""
    token_file: str | None = None


def read_submission(run_dir: Path) -> Submission | None:
    try:
        saved = json.loads((run_dir / SUBMISSION_FILE).read_bytes())
        return Submission(**{name: saved[name] for name in Submission.__dataclass_fields__ if name in saved})
    except (OSError, ValueError, TypeError):
        return None


def write_submission(run_dir: Path, submission: Submission | None) -> None:
    if submission is None:
        (run_dir / SUBMISSION_FILE).unlink(missing_ok=True)
    else:
        write_atomically(run_dir / SUBMISSION_FILE, json.dumps(asdict(submission)) + "\n")
