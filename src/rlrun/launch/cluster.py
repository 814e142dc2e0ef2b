"""Handing runs to a scheduler so that none is lost or started twice, and following them there."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from rlrun.findings import Finding, RlrunError, error
from rlrun.launch.base import Batch
from rlrun.launch.registry import SCHEDULERS
from rlrun.launch.status import Progress, Watcher, states
from rlrun.runtime.limits import Limits
from rlrun.runtime.processes import FINISH_SECONDS
from rlrun.runtime.state import State, Submission, break_stale_lock, read_submission, write_submission
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import enrol, freeze, hand_over_secrets, is_left_alone
from rlrun.store.submissions import submitting

POLL_SECONDS = 0.5
LONGEST_SECONDS_BETWEEN_QUERIES = 30.0
_NO_ROOM = "the queue takes no more of your jobs. Repeat the command once some have ended, or add --wait"


def submit(launched: Sequence[Progress], *, fresh: bool) -> None:
    """Freeze the jobs and submit them. Raise only while nothing has been submitted."""
    with submitting({progress.job.directory.parent for progress in launched}):
        current = states([RunFolder(progress.job.directory) for progress in launched])
        wanted = [one for one, state in zip(launched, current, strict=True) if _should_submit(one, state, fresh)]
        batches = []
        for name, scheduler in SCHEDULERS.items():
            if jobs := [progress.job for progress in wanted if progress.job.run.launcher.name == name]:
                batches += scheduler.batches(jobs)
        for progress in launched:
            enrol(progress.job)
        by_folder = {progress.job.directory: progress for progress in wanted}
        for batch in batches:
            for job, submission in zip(batch.jobs, batch.submissions, strict=True):
                _freeze(by_folder[job.directory], submission, fresh)
        for number, batch in enumerate(batches):
            try:
                _send(batch, [by_folder[job.directory] for job in batch.jobs])
            except RlrunError as problem:
                for progress in (by_folder[job.directory] for unsent in batches[number:] for job in unsent.jobs):
                    RunFolder(progress.job.directory).forget_secrets()
                    progress.state, progress.remark = "failed", f"it was not submitted: {problem}".rstrip(".")
                if number == 0:
                    raise
                return


def under_its_job(run_dir: Path) -> Finding:
    return error("run-is-live", f"--fresh would pull {run_dir.name} from under its job. First: rlrun cancel {run_dir}")


def _should_submit(progress: Progress, state: State, fresh: bool) -> bool:
    job, folder = progress.job, RunFolder(progress.job.directory)
    if folder.is_taken(state.state):
        if fresh:
            raise RlrunError(under_its_job(job.directory))
        progress.start_from_checkpoint()
        submission = read_submission(job.directory)
        progress.state, progress.job_id = state.state, submission.job_id if submission else None
        progress.remark = f"already {'running' if state.state == 'running' else 'queued'}"
        if (steps := folder.read().steps) < job.facts.steps:
            progress.remark += f", for {steps} steps; repeat this command once it has ended"
        earlier = Limits.read(job.directory)
        if (earlier.rules, earlier.sweep) != (job.limits.rules, job.limits.sweep):
            progress.remark += ", under its earlier stop rules, halving and budget"
        return False
    if not fresh and is_left_alone(job):
        progress.skip()
        return False
    return True


def _freeze(progress: Progress, submission: Submission, fresh: bool) -> None:
    # If another process has taken the run meanwhile, the job finds that it has no ticket, and exits.
    job, deadline = progress.job, time.monotonic() + FINISH_SECONDS
    if read_submission(job.directory) and RunFolder(job.directory).is_owned():
        break_stale_lock(job.directory)
    # A supervisor keeps the lock for a moment after it has recorded the end.
    while (outcome := freeze(job, fresh=fresh, submission=submission)) == "busy":
        if RunFolder(job.directory).state().is_live or time.monotonic() > deadline:
            progress.state, progress.remark = "running", "another process is training it"
            return
        time.sleep(POLL_SECONDS)
    if outcome == "finished":
        progress.skip()
        return
    progress.start_from_checkpoint()
    if not SCHEDULERS[submission.launcher].inherits_environment(job.run):
        hand_over_secrets(job)


def _send(batch: Batch, launched: Sequence[Progress]) -> None:
    job_ids = batch.send()
    for progress, submission, job_id in zip_longest(launched, batch.submissions, job_ids):
        folder = RunFolder(progress.job.directory)
        if read_submission(folder.path) != submission:
            continue
        progress.awaits_room = job_id is None
        if progress.awaits_room:
            progress.state, progress.remark = "failed", f"it was not submitted: {_NO_ROOM}"
            folder.settle(replace(folder.state(), state="failed", reason=progress.remark), submission)
            continue
        progress.state, progress.job_id, progress.remark = "pending", job_id, batch.remark
        with contextlib.suppress(OSError):  # The ticket alone finds the job.
            write_submission(folder.path, replace(submission, job_id=job_id))


def follow(launched: Sequence[Progress], watcher: Watcher) -> None:
    """Follow jobs to their end, reading their folders often and querying the shared scheduler less and less."""
    live = [progress for progress in launched if progress.is_live]
    last_poll, next_query, interval = time.monotonic(), 0.0, 1.0
    recorded: dict[Progress, State] = {}
    left_out = [progress for progress in launched if progress.awaits_room]
    room = max(1, len(live))
    while live or left_out:
        now, folders = time.monotonic(), [RunFolder(progress.job.directory) for progress in live]
        is_query = now >= next_query
        if is_query:
            next_query, interval = now + interval, min(interval * 1.5, LONGEST_SECONDS_BETWEEN_QUERIES)
        on_file = [folder.state() for folder in folders]
        for progress, filed, state in zip(live, on_file, states(folders) if is_query else on_file, strict=True):
            progress.seconds += now - last_poll if progress.state == "running" else 0
            has_changed = progress.refresh()
            if is_query or recorded.get(progress) != filed:
                has_changed |= (progress.state, progress.remark) != (state.state, state.reason)
                progress.state, progress.remark, recorded[progress] = state.state, state.reason, filed
                progress.stopped_by = state.stopped_by
            if has_changed:
                watcher(progress)
        still_live = [progress for progress in live if progress.is_live]
        if left_out and is_query and len(still_live) < room:
            still_live += _submit_more(left_out[: room - len(still_live)])
            left_out = [progress for progress in left_out if progress.awaits_room]
        live, last_poll = still_live, now
        time.sleep(max(POLL_SECONDS, len(live) / 200) if live or left_out else 0)


def _submit_more(chosen: Sequence[Progress]) -> list[Progress]:
    """Submit jobs that the queue had no room for, and return those that are now live."""
    for progress in chosen:
        progress.state, progress.awaits_room = "pending", False
    submit(chosen, fresh=False)
    return [progress for progress in chosen if progress.is_live]
