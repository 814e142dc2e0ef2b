"""Reading a run folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rlrun.config.schema import Run
from rlrun.findings import RlrunError, error
from rlrun.runtime import metrics
from rlrun.runtime.files import try_lock
from rlrun.runtime.state import LOCK_FILE, SaveMarker, State, log_path, read_state

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
SCRIPT_FILE = "run.sh"
_LOG_TAIL_BYTES = 16_384


@dataclass(frozen=True)
class Record:
    """What a reader needs of `run.json`."""

    id: str
    name: str
    steps: int
    marker: SaveMarker
    digests: Mapping[str, str | None]
    run: Run


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def read(self) -> Record:
        file = self.path / RECORD_FILE
        try:
            saved = json.loads(file.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                message = (
                    f"{file} has format version {saved['format_version']}, from a newer rlrun. Upgrade to open it."
                )
                raise RlrunError(error("newer-run-folder", message))
            marker = SaveMarker(**saved["marker"])
            return Record(
                saved["id"],
                saved["name"],
                saved["steps"],
                marker,
                saved["digests"],
                Run.model_validate(saved["config"]),
            )
        except (OSError, ValueError, LookupError, TypeError) as problem:
            message = f"{file} is missing or damaged. Repeating the run's `train` command writes it again."
            raise RlrunError(error("damaged-run-folder", message)) from problem

    def state(self) -> State:
        """The recorded state, unless its owner died without a word."""
        state = read_state(self.path)
        if state.state == "running" and not self.is_owned():
            state = read_state(self.path)  # It may have ended between the two looks.
            if state.state == "running":
                return replace(state, state="failed", reason="its supervisor was killed")
        return state

    def is_owned(self) -> bool:
        try:
            lock = try_lock(self.path / LOCK_FILE, shared=True)
        except OSError:
            return False
        if lock is not None:
            lock.close()
        return lock is None

    def rows(self) -> list[metrics.Row]:
        return metrics.read_rows(self.path)

    def step(self, marker: SaveMarker) -> int:
        """The last step trained. Not every trainer writes metrics, but each saves checkpoints."""
        rows = self.rows()
        return int(rows[-1]["step"]) if rows else marker.saved_step(self.path)

    def log(self) -> Path:
        return log_path(self.path, read_state(self.path).attempt)

    def last_log_lines(self, number: int) -> list[str]:
        try:
            with self.log().open("rb") as file:
                file.seek(max(0, self.log().stat().st_size - _LOG_TAIL_BYTES))
                lines = file.read().decode(errors="replace").splitlines()
        except OSError:
            return []
        return [line for line in lines if line.strip()][-number:]


def find_runs(root: Path) -> list[RunFolder]:
    """The run folders under a root, oldest first."""
    records = sorted(root.glob(f"*/{RECORD_FILE}"), key=lambda record: record.lstat().st_mtime)
    return [RunFolder(record.parent) for record in records]
