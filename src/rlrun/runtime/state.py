"""A run's state and progress, as files in its folder."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rlrun.runtime.files import write_atomically

Phase = Literal["pending", "running", "done", "failed", "cancelled"]

STATE_FILE = "state.json"
LOCK_FILE = "lock"
CANCEL_FILE = "cancel"
"""Asks whoever has the run, on whichever machine, to stop."""
HEARTBEAT_SECONDS = 30
"""How often a supervisor touches the state file."""
SILENT_SECONDS = 300
"""After this long without a sign of life, a process or a folder is taken to be gone."""


@dataclass(frozen=True)
class State:
    """`state.json`: a run's phase, and its attempts so far."""

    state: Phase = "pending"
    attempt: int = 0
    """How many times the trainer has been started; it names the log."""
    reason: str | None = None
    """Why the run failed, or what it waits for."""
    from_step: int = 0
    """The checkpoint that the latest attempt began from."""
    tries: int = 0
    """How many attempts in a row have begun from it."""
    save_every: int | None = None
    """What the supervisor has put in the place of `run.save_every`, which did not fit an allocation."""

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")


def read_state(run_dir: Path) -> State:
    try:
        saved = json.loads((run_dir / STATE_FILE).read_bytes())
        tries = saved["from_step"], saved["tries"]
        return State(saved["state"], saved["attempt"], saved["reason"], *tries, saved.get("save_every"))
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
