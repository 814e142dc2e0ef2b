"""Reading a run folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from rlrun.config.schema import Run
from rlrun.findings import RlrunError, error
from rlrun.runtime import metrics
from rlrun.runtime.base_model import Pin
from rlrun.runtime.feed import without_colour
from rlrun.runtime.files import Tail, is_locked, read_end, try_lock
from rlrun.runtime.secrets import SECRETS_FILE
from rlrun.runtime.state import (
    CANCEL_FILE,
    LOCK_FILE,
    Phase,
    SaveMarker,
    State,
    Submission,
    log_path,
    read_state,
    read_submission,
    write_state,
)
from rlrun.store.layout import RECORD_FILE
from rlrun.store.submissions import is_abandoned, job_log

FORMAT_VERSION = 1
_LOG_TAIL_BYTES = 262_144
# Root causes come before their consequences: when one rank runs out of memory, the others time out.
_CAUSES = {
    r"No space left on device|Disk quota exceeded": "the disk is full",
    r"(?:ModuleNotFoundError|python[\d.]*): No module named '?([\w.]+)": "missing module {0}; check backend.python",
    r"(?:CUDA|HIP|MPS backend|CUDA error:|Cuda failure \d+) '?out of memory|torch\.(?:cuda\.)?OutOfMemoryError"
    r"|No available memory for the cache blocks": "out of GPU memory",
    r"oom[-_]kill|node (?:was )?running low on memory|DefaultCPUAllocator: can't allocate|^MemoryError"
    r"|Cannot allocate memory": "out of host memory",
    r"uncorrectable (?:ECC|NVLink) error|fallen off the bus": "a GPU has failed",
    r"Watchdog caught collective operation timeout|(?:NCCL|Nccl).*(?:[Tt]imed out|[Tt]imeout\b)": "NCCL time-out",
    r"NCCL error|nccl(?:System|Internal|Remote|UnhandledCuda)Error": "NCCL error; NCCL_DEBUG=INFO says more",
}
_EXCEPTION = re.compile(
    r"^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w*(?:Error|Exception)(?:\(\w+\))?: \S.*)"
    # One without a message, as from a bare `assert`, is known by the traceback's last line of code.
    r"|^(?P<rank>(?:\[rank\d+\]: )?) {4}(?P<code>[^\s^~].*)\n(?:(?P=rank) +[~^]+\r?\n)?"
    r"(?P=rank)(?P<bare>(?:\w+\.)*(?:\w*(?:Error|Exception)|StopIteration)):? *\r?$"
    r"|^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w+Error):? *\r?$",
    re.MULTILINE,
)
_LONGEST = 160
_END_BYTES = 1 << 20


@dataclass(frozen=True)
class HeldOut:
    """The rows that a run is scored on."""

    digest: str
    too_long: int | None
    """How many of them are left out, if they were counted."""


class Record(BaseModel, frozen=True, defer_build=True):
    """What a reader needs of `run.json`."""

    id: str
    name: str
    steps: int
    marker: SaveMarker
    digests: dict[str, str | None]
    run: Run = Field(validation_alias="config")
    saved: Mapping[str, Any] = Field(repr=False)
    """All of it."""
    pins: dict[str, Pin] = {}
    """The weights and the tokenizer that it began with, by key."""
    finished: list[int] = []
    """The lengths at which it was done before it was extended."""
    held_out: HeldOut | None = None
    id_covers_install: bool = False

    @property
    def training(self) -> str | None:
        """A token that lasts until the run is started over. None if a damaged record was written again."""
        return self.saved.get("training")


def read_record(file: Path) -> Record:
    try:
        saved = json.loads(file.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            message = (
                f"{file} has format version {saved['format_version']}, and this rlrun reads up to {FORMAT_VERSION}. "
                "Upgrade rlrun to open it."
            )
            raise RlrunError(error("newer-run-folder", message))
        record = Record.model_validate({**migrated(saved), "saved": saved})
        if record.marker.units_per_step < 1:
            raise ValueError
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as problem:
        raise damaged(file, problem) from problem
    return record


def migrated(saved: Any) -> Any:
    """Upgrade a record in place. Before `env.max_failure_rate`, it held the default of `env.failed_reward` as 0."""
    with contextlib.suppress(LookupError, TypeError):
        env = saved["config"]["env"]
        if "max_failure_rate" not in env and env["failed_reward"] == 0:
            env["failed_reward"] = None
    return saved


def damaged(file: Path, problem: Exception) -> RlrunError:
    if isinstance(problem, ValidationError):
        first = problem.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            message = f"{file} has the key {key}, which may be from a newer rlrun. Upgrade rlrun to open it."
            return RlrunError(error("newer-run-folder", message))
        why = f"it has no {key}" if first["type"] == "missing" else f"its {key} is not valid"
    elif isinstance(problem, json.JSONDecodeError):
        why = f"line {problem.lineno} is not JSON"
    elif isinstance(problem, OSError):
        why = problem.strerror or "it cannot be read"
    else:
        why = "it is not a run's record"
    message = f"{file} is missing or damaged: {why}. Repeating the run's `train` command writes it again."
    return RlrunError(error("damaged-run-folder", message))


@dataclass(frozen=True)
class RunFolder:
    """A run's folder: its record, state, metrics and logs."""

    path: Path

    def read(self) -> Record:
        return read_record(self.path / RECORD_FILE)

    def state(self) -> State:
        """Return the recorded state, corrected if its owner was killed. For a cluster's job, use `launch.states`."""
        state = read_state(self.path)
        if state.state == "running" and not read_submission(self.path) and not self.is_owned():
            state = read_state(self.path)  # It may have ended between the two reads.
            if state.state == "running":
                return replace(state, state="failed", reason="its supervisor was killed")
        if state.is_waiting and self.is_asked_to_cancel():
            return replace(state, state="cancelled", reason=None, stopped_by=None)
        if state.state == "pending" and not read_submission(self.path) and is_abandoned(self.path):
            return replace(state, state="cancelled", reason="the `train` that was to start it has ended")
        return state

    def result(self, state: State, record: Record) -> tuple[State, int]:
        """Return the state and the length to show. An extension that ended with nothing saved leaves the run done."""
        if state.state not in ("failed", "cancelled") or not record.finished:
            return state, record.steps
        length = max(record.finished)
        if record.marker.saved_step(self.path) != length:
            return state, record.steps
        ending = "was cancelled" if state.state == "cancelled" else f"failed: {state.reason}"
        target = f" to {record.steps:,} steps" if record.steps else ""
        return replace(state, state="done", reason=f"its extension{target} {ending}"), length

    def settle(self, ending: State, submission: Submission | None) -> None:
        """Record an end that no supervisor could, unless the run has moved on since."""
        with contextlib.suppress(OSError), self.locked() as state:
            if state and (state.is_live or state.is_waiting) and read_submission(self.path) == submission:
                write_state(self.path, replace(ending, stopped_by=None))
                self.forget_secrets()

    @contextlib.contextmanager
    def locked(self) -> Iterator[State | None]:
        """Hold the run's lock, and give its recorded state. Give None if the run has an owner."""
        with try_lock(self.path / LOCK_FILE) or contextlib.nullcontext() as lock:
            yield read_state(self.path) if lock else None

    def forget_secrets(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / SECRETS_FILE).unlink()

    def is_taken(self, phase: Phase) -> bool:
        """Return whether the run trains or is queued. A pending run without a cluster job is merely not started."""
        return phase == "running" or (phase == "pending" and read_submission(self.path) is not None)

    def is_owned(self) -> bool:
        return is_locked(self.path / LOCK_FILE)

    def is_asked_to_cancel(self) -> bool:
        return os.path.exists(self.path / CANCEL_FILE)

    def was_cancelled_with_its_sweep(self) -> bool:
        return self.is_asked_to_cancel() and os.path.getsize(self.path / CANCEL_FILE) > 0

    def rows(self) -> list[metrics.Row]:
        return metrics.read_rows(self.path)

    def saved_step(self) -> int:
        return self.read().marker.saved_step(self.path)

    def log(self) -> Path:
        """Return the latest attempt's log, or the cluster job's own output if that job started no attempt."""
        attempt = log_path(self.path, read_state(self.path).attempt)
        if submission := read_submission(self.path):
            output = job_log(self.path.parent, submission)
            if output.exists() and not (read_state(self.path).tries and attempt.exists()):
                return output
        return attempt

    def last_log_lines(self, number: int) -> list[str]:
        return [line for line in self._log_end().splitlines() if line.strip()][-number:]

    def likely_cause(self) -> str | None:
        return likely_cause(self._log_end())

    def _log_end(self) -> str:
        return without_colour(read_end(self.log(), _LOG_TAIL_BYTES).decode(errors="replace"))


def find_runs(root: Path) -> list[RunFolder]:
    """Return the run folders under a root, oldest first."""
    records = sorted(root.glob(f"*/{RECORD_FILE}"), key=lambda record: record.lstat().st_mtime)
    return [RunFolder(record.parent) for record in records]


def likely_cause(log_end: str) -> str | None:
    text = without_colour(log_end)
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, text, re.MULTILINE):
            return cause.format(*match.groups())
    found = _EXCEPTION.findall(text)
    raised = [f"{bare} at `{code.strip()}`" if bare else whole or alone for whole, _, code, bare, alone in found]
    return next((line.strip()[:_LONGEST] for line in reversed(raised) if "ChildFailedError" not in line), None)


class LogReader:
    """Follows a run's log from one attempt to the next."""

    def __init__(self, folder: RunFolder, *, every_attempt: bool) -> None:
        self._folder, self._attempt, self._every_attempt = folder, read_state(folder.path).attempt, every_attempt
        if every_attempt:
            self._attempt = min(self._attempt, 1)
        self._tail = Tail(log_path(folder.path, self._attempt) if every_attempt and self._attempt else folder.log())

    @property
    def path(self) -> Path:
        return self._tail.path

    def last_lines(self, number: int, *, is_final: bool) -> Iterator[bytes]:
        """Return the log's last lines, without reading all of it."""
        if not self._every_attempt:
            with contextlib.suppress(OSError):
                self._tail = Tail(self.path, max(0, self.path.stat().st_size - _END_BYTES - number * 1000))
        return iter(deque(self.new_lines(is_final=is_final), maxlen=number))

    def new_lines(self, *, is_final: bool) -> Iterator[bytes]:
        """Yield the lines added since the last call. An unfinished one is held back unless nothing more will come."""
        while True:
            # Looked for first, so that nothing can be added to this one once it has been read.
            following = log_path(self._folder.path, self._attempt + 1)
            has_ended = following.exists()
            yield from self._tail.new_lines(has_ended=has_ended or is_final)
            if not has_ended:
                break
            self._attempt, self._tail = self._attempt + 1, Tail(following)
            yield f"--- attempt {self._attempt} ---".encode()
        # A job that failed before its first attempt has only its own output.
        if is_final and self.path != self._folder.log():
            self._tail = Tail(self._folder.log())
            yield from self._tail.new_lines(has_ended=True)
