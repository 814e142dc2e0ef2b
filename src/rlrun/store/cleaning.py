"""Which of a run's checkpoints can go, how much that frees, and their removal."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlrun import backends
from rlrun.findings import RlrunError, error
from rlrun.runtime import sample_log
from rlrun.runtime.checkpoints import DAMAGED, DISCARDED, CheckpointLayout, Retention, best_of, discard, surplus
from rlrun.runtime.files import stamp, try_lock
from rlrun.runtime.state import (
    LOCK_FILE,
    SILENT_SECONDS,
    STATE_FILE,
    State,
    read_state,
    read_submission,
    seconds_of_silence,
)
from rlrun.store.checkpoints import read_parent
from rlrun.store.folder import Record, RunFolder, find_runs

_LEFTOVERS = (f"{DISCARDED}*", f"{DAMAGED}*", ".partial")


class Policy(NamedTuple):
    """Which checkpoints `rlrun clean` keeps."""

    keep: int
    """How many of the newest whole checkpoints stay: at least one."""
    keep_every: int | None
    """None for each run's own `run.keep_every`, and 0 for no such checkpoints."""
    spares_parents: bool
    """Otherwise a parent keeps only the checkpoints that were branched from, beside those above."""
    keeps_results: bool = False
    """Whether the best checkpoint stays, and those of the lengths at which the run was done."""
    drops_samples: bool = False


class Branch(NamedTuple):
    """A run that was branched from another's checkpoint."""

    id: str
    step: int


@dataclass(frozen=True)
class Survey:
    """What cleaning would remove from one run, and what it would keep."""

    folder: RunFolder
    record: Record
    state: State
    state_stamp: str | None
    """It changes if the run is started again."""
    bytes: int
    kept_steps: list[int]
    removed_steps: list[int]
    removed: list[Path]
    """Those checkpoints, torn ones, what a kill left of others, and perhaps the sample log."""
    freed_bytes: int
    spared: str | None
    """Why all of its checkpoints stay."""
    best_step: int | None
    """That of the best checkpoint, where anything is to be removed."""


def branches_under(roots: Iterable[Path]) -> dict[str, list[Branch]]:
    """Return the branches under these roots, by their parent's id."""
    branches = defaultdict(list)
    for folder in (folder for root in dict.fromkeys(roots) for folder in find_runs(root)):
        if parent := read_parent(folder.path):
            branches[str(parent.id).partition(".")[0]].append(Branch(folder.path.name, parent.step))
    return branches


def survey(folder: RunFolder, state: State, policy: Policy, branches: dict[str, list[Branch]]) -> Survey:
    state_stamp, record = stamp(folder.path / STATE_FILE), folder.read()
    backend, children = backends.get(record.run.backend.name), branches.get(record.id, [])
    layout, home = backend.checkpoint_layout(record.run), (folder.path / record.marker.file).parent
    whole = layout.whole(folder.path, record.marker) if layout else []
    live, spared, removed = _why_live(folder, state), None, list[Path]()
    if live:
        spared = live
    elif children and policy.spares_parents:
        spared = f"it is the parent of {children[0].id}"
    elif layout is None:
        spared = f"{backend.title} does not say how its checkpoints lie"
    elif not home.resolve().is_relative_to(folder.path.resolve()):
        spared = "its checkpoints lie outside its folder"
    else:
        removed = _removable(folder.path, record, layout, policy, {child.step for child in children})
    best = best_of(folder.path, whole) if removed else None
    samples = folder.path / sample_log.FOLDER
    if policy.drops_samples and not live and samples.is_dir() and not samples.is_symlink():
        removed.append(samples)
    return Survey(
        folder,
        record,
        state,
        state_stamp,
        bytes=sum({(file.st_dev, file.st_ino): file.st_size for file in _files(folder.path)}.values()),
        kept_steps=[one.step for one in whole if one.path not in removed],
        removed_steps=[one.step for one in whole if one.path in removed],
        removed=removed,
        freed_bytes=_freed_bytes(removed),
        spared=spared,
        best_step=best.step if best else None,
    )


def clean(found: Survey) -> None:
    """Remove what a survey found. The user may have taken long to agree, so the run is locked and checked again."""
    run_dir = found.folder.path
    try:
        with try_lock(run_dir / LOCK_FILE) or contextlib.nullcontext() as lock:
            if lock is None or stamp(run_dir / STATE_FILE) != found.state_stamp:
                message = f"{run_dir} has been started since it was listed, and is spared."
                raise RlrunError(error("not-cleaned", message))
            for path in filter(os.path.lexists, found.removed):
                if path.name.startswith(".") or path.name == sample_log.FOLDER:
                    shutil.rmtree(path)
                else:
                    discard(path)
                for stubborn in path.parent.glob(f"{DISCARDED}{path.name}"):
                    shutil.rmtree(stubborn)  # Raises the error that kept it there.
    except OSError as problem:
        message = f"{run_dir} was not cleaned to the end: {problem.strerror}. Its newest checkpoint is whole."
        raise RlrunError(error("not-cleaned", message)) from problem


def _why_live(folder: RunFolder, state: State) -> str | None:
    if state.is_live or state.is_waiting or folder.is_owned():
        return "it is live"
    # A cluster's file system may hide the lock, and the checkpoint being written would then pass for a torn one.
    says_running = read_state(folder.path).state == "running" and not read_submission(folder.path)
    if says_running and seconds_of_silence(folder.path) < SILENT_SECONDS:
        return f"it was running less than {SILENT_SECONDS // 60} minutes ago"
    return None


def _removable(run_dir: Path, record: Record, layout: CheckpointLayout, policy: Policy, wanted: set[int]) -> list[Path]:
    marker, every = record.marker, record.run.run.keep_every if policy.keep_every is None else policy.keep_every
    whole = [one for one in layout.whole(run_dir, marker) if not one.path.is_symlink()]
    retention = Retention(layout, keep=None, keep_every=None, keep_best=True, finished=record.finished)
    results = retention.results(run_dir, whole) if policy.keeps_results else []
    older = [one for one in surplus(whole, policy.keep, every, results) if one.step not in wanted]
    # Without a whole one, the marker or the layout may be what is wrong. The marker's own is never suspected.
    doubted = [one for one in layout.found(run_dir, marker) if whole and one.step != marker.saved_step(run_dir)]
    torn = [one for one in doubted if not layout.is_complete(one.path)]
    paths = [one.path for one in (*older, *torn)]
    paths += (path for pattern in _LEFTOVERS for path in (run_dir / marker.file).parent.glob(pattern))
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def _freed_bytes(folders: Collection[Path]) -> int:
    # A file that also has a name elsewhere, as in a branch, frees nothing.
    files = [file for folder in folders for file in _files(folder)]
    names = Counter((file.st_dev, file.st_ino) for file in files)
    sizes = {(file.st_dev, file.st_ino): file for file in files}
    return sum(file.st_size for inode, file in sizes.items() if names[inode] == file.st_nlink)


def _files(folder: Path) -> Iterator[os.stat_result]:
    # No link is followed.
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # A live run has just pruned it.
                yield os.lstat(os.path.join(parent, name))
