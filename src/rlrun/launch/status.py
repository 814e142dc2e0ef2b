"""A run's true state, from its folder and its scheduler, and cancelling it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace

from rlrun.launch.base import JobStatus, Scheduler
from rlrun.launch.registry import SCHEDULERS
from rlrun.runtime.state import CANCEL_FILE, SILENT_SECONDS, State, read_state, seconds_of_silence
from rlrun.runtime.submission import Submission, read_submission
from rlrun.store.folder import RunFolder
from rlrun.store.submissions import is_being_submitted, writing_to

PATIENCE_SECONDS = 60.0


def states(folders: Sequence[RunFolder]) -> list[State]:
    """Each scheduler is asked once, and only of runs that have not recorded their end."""
    found = {folder: folder.state() for folder in folders}
    submitted = {
        folder: submission
        for folder, state in found.items()
        if state.is_live and (submission := read_submission(folder.path))
    }
    for name, scheduler in SCHEDULERS.items():
        if own := {folder: submission for folder, submission in submitted.items() if submission.launcher == name}:
            for folder, sighting in zip(own, scheduler.look(list(own.values())), strict=True):
                found[folder] = _judge(folder, own[folder], scheduler, sighting)
    return [found[folder] for folder in folders]


def cancel(folders: Sequence[RunFolder]) -> list[RunFolder]:
    """Waits a while for them to stop, and returns those that have not."""
    live = {folder: state for folder, state in zip(folders, states(folders), strict=True) if state.is_live}
    submissions = {folder: read_submission(folder.path) for folder in live}
    try:
        for folder in live:
            with writing_to(folder.path):
                (folder.path / CANCEL_FILE).touch()
    finally:  # A full disk must not keep a job on its GPUs.
        for name, scheduler in SCHEDULERS.items():
            if own := {folder.path: each for folder, each in submissions.items() if each and each.launcher == name}:
                scheduler.cancel(own)
    for folder, state in live.items():
        if state.state == "pending":
            folder.settle(replace(state, state="cancelled", reason=None), submissions[folder])
    waiting, deadline = list(live), time.monotonic() + PATIENCE_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.5)
        stopping = zip(waiting, states(waiting), strict=True)
        waiting = [folder for folder, state in stopping if state.is_live or folder.is_owned()]
    return waiting


def _judge(folder: RunFolder, submission: Submission, scheduler: Scheduler, sighting: JobStatus) -> State:
    with contextlib.suppress(OSError):
        os.listdir(folder.path)  # It makes NFS look again.
    state, job = read_state(folder.path), f"{scheduler.title} job {sighting.job_id or submission.job_id or ''}".strip()
    if not state.is_live or read_submission(folder.path) != submission:
        return state  # It ended, or was submitted, while the scheduler was asked.
    silence = seconds_of_silence(folder.path) if state.state == "running" else 0
    silent = f"no word from it for {silence / 60:.0f} min" if silence > SILENT_SECONDS else None
    if sighting.phase == "running":
        return replace(state, reason=silent or state.reason)
    if sighting.phase == "pending":
        return replace(state, state="pending", reason="; ".join(filter(None, [state.reason, sighting.detail])) or None)
    if folder.is_asked_to_cancel():
        return replace(state, state="cancelled", reason=None)
    if sighting.phase == "unreachable":
        reason = "; ".join(filter(None, [silent, sighting.detail]))
        return replace(state, state="failed" if silent else state.state, reason=reason)
    if sighting.phase == "gone":
        if submission.job_id is not None:
            folder.forget_secrets()
            return replace(state, state="failed", reason=f"{job} is gone, and left no word")
        if is_being_submitted(folder.path.parent):
            return replace(state, reason="being submitted")
        return replace(state, state="failed", reason="its submission was cut short")
    if sighting.phase == "cancelled":
        ending = replace(state, state="cancelled", reason=None)
    else:
        ending = replace(state, state="failed", reason=f"{job} {sighting.detail}")
    folder.settle(ending, submission)  # Without accounting, SLURM forgets a job in five minutes.
    return ending
