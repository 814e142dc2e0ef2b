"""Who is to start a run. `ROOT/.submissions/` has each cluster job's script and its own output, under its ticket."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from rlrun.findings import RlrunError, error
from rlrun.runtime.files import is_locked, make_shared_folder, try_lock
from rlrun.runtime.state import Submission

SUBMISSIONS_FOLDER = ".submissions"
QUEUES_FOLDER = ".queues"
_LOCK_FILE = "lock"
QUEUE_FILE = "queue"
"""In a run folder: names the lock that is held by the local `train` which is to start the run."""
_held: set[Path] = set()


def ticket_folder(root: Path, ticket: str) -> Path:
    return root / SUBMISSIONS_FOLDER / ticket


def job_log(root: Path, submission: Submission) -> Path:
    return ticket_folder(root, submission.ticket) / f"{submission.task or 0}.log"


@contextlib.contextmanager
def submitting(roots: Collection[Path]) -> Iterator[None]:
    """Hold the roots' submission locks, so that a second submitter sees the first one's jobs."""
    with contextlib.ExitStack() as held:
        for root in sorted(set(roots)):
            with writing_to(root):
                _create(root)
                while (lock := try_lock(root / SUBMISSIONS_FOLDER / _LOCK_FILE)) is None:
                    time.sleep(0.1)
            held.enter_context(lock)
        _held.update(roots)
        held.callback(_held.difference_update, roots)
        yield


@contextlib.contextmanager
def queueing(folders: Collection[Path]) -> Iterator[str]:
    """Hold a lock for a local launch. However that ends, the runs that it has not started then read as cancelled."""
    name = uuid.uuid4().hex
    with contextlib.ExitStack() as held:
        for root in {folder.parent for folder in folders}:
            with writing_to(root):
                make_shared_folder(root / QUEUES_FOLDER)
                lock = try_lock(root / QUEUES_FOLDER / name)
            held.callback((root / QUEUES_FOLDER / name).unlink, missing_ok=True)
            held.enter_context(lock or contextlib.nullcontext())
        yield name


def is_abandoned(run_dir: Path) -> bool:
    try:
        return not is_locked(run_dir.parent / QUEUES_FOLDER / (run_dir / QUEUE_FILE).read_text(errors="replace"))
    except (OSError, ValueError):
        return False


def is_being_submitted(root: Path) -> bool:
    """Return whether another process is submitting runs under this root."""
    return root not in _held and is_locked(root / SUBMISSIONS_FOLDER / _LOCK_FILE)


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        message = f"{folder} cannot be written: {problem.strerror}. Free some space, or add run.root=PATH."
        raise RlrunError(error("unwritable-root", message, "run.root")) from problem


def _create(root: Path) -> None:
    folder = root / SUBMISSIONS_FOLDER
    if not (folder / _LOCK_FILE).exists():
        make_shared_folder(folder)
        (folder / _LOCK_FILE).touch()
        with contextlib.suppress(OSError):
            (folder / _LOCK_FILE).chmod(root.stat().st_mode & 0o666)
