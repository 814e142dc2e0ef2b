"""Starting jobs: all at once, or a halving's round by round."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rlrun.findings import RlrunError, error
from rlrun.launch import background, cluster, halving
from rlrun.launch.foreground import train_here
from rlrun.launch.registry import SCHEDULERS
from rlrun.launch.status import Progress, Watcher, states
from rlrun.runtime.limits import Limits, Stop, SweepLimits
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import enrol, freeze, load_job
from rlrun.store.job import Job
from rlrun.store.submissions import submitting


def is_on_a_cluster(job: Job) -> bool:
    return job.run.launcher.name in SCHEDULERS


def start(launched: Sequence[Progress], watcher: Watcher, *, fresh: bool, wait: bool) -> None:
    _submit(launched, fresh=fresh)
    _follow(launched, watcher, fresh=fresh, wait=wait)


def freeze_for_later(launched: Sequence[Progress], *, fresh: bool, stop: Stop | None = None) -> None:
    """Freeze the runs that are not under way, so that another process can start them."""
    folders = [RunFolder(progress.job.directory) for progress in launched]
    with submitting({folder.path.parent for folder in folders}):
        found = zip(folders, states(folders), strict=True)
        taken = {folder.path for folder, state in found if folder.is_taken(state.state)}
        if fresh and taken:
            raise RlrunError(cluster.under_its_job(min(taken)))
        for job in (progress.job for progress in launched):
            if job.directory in taken:
                enrol(job)
            else:
                freeze(job, fresh=fresh, stop=stop)


def run_halving(
    sweep: SweepLimits, launched: Sequence[Progress], watcher: Watcher, *, wait: bool, is_in_a_job: bool = False
) -> None:
    """Train the rounds that are left. On a cluster, start only the next unless `wait`, and arrange for the rest."""
    assert sweep.halving
    known, tried = {progress.job.directory: progress for progress in launched}, None
    while True:
        now = halving.standing(sweep.halving)
        halving.record_drops(now.dropped)
        to_try = now.step, [(run, state.state, state.attempt) for run, state in now.due.items()]
        is_stuck = bool(now.due) and to_try == tried
        if now.halt or is_stuck:
            halving.record_halt(sweep.halving, now.halt or "a round could not be started")
        update(launched, watcher)
        if is_stuck or not now.due:
            return
        tried = to_try
        known |= {run: Progress(load_job(RunFolder(run))) for run in now.due if run not in known}
        due = [known[run].renewed(known[run].job.within(sweep, now.step)) for run in now.due]
        _submit(due, fresh=False)
        is_remote = all(is_on_a_cluster(progress.job) for progress in due)
        has_sequel = now.step < sweep.halving.rounds[-1] or not _are_queued(due)
        if is_remote and has_sequel and not _queue_next_round(sweep, due) and not wait:
            if is_in_a_job:  # A process in the background would end with it.
                raise RlrunError(error("slurm-failed", "The job that starts the next round could not be queued."))
            background.spawn(background.command([sweep.file], "--wait"), Path(sweep.file).with_suffix(".log"))
        if is_remote and not wait:
            return
        _follow(due, watcher, fresh=False, wait=True)
        if any(progress.is_interrupted for progress in due):
            return


def _are_queued(due: Sequence[Progress]) -> bool:
    """Tell whether each run is on its way to this round's end. One may still be ending the round before."""
    return not any(one.awaits_room or Limits.read(one.job.directory).until != one.job.limits.until for one in due)


def _queue_next_round(sweep: SweepLimits, due: Sequence[Progress]) -> bool:
    """Have the scheduler start it, so that it outlives this machine's processes too. Return whether it will."""
    job, live = due[0].job, [progress.job_id for progress in due if progress.job_id and progress.is_live]
    if not live or {progress.job.run.launcher.name for progress in due} != {job.run.launcher.name}:
        return False
    command, log = background.command([sweep.file], "--in-a-job"), Path(sweep.file).with_suffix(".log")
    return SCHEDULERS[job.run.launcher.name].run_after(live, job, command, log)


def _submit(launched: Sequence[Progress], *, fresh: bool) -> None:
    if remote := [progress for progress in launched if is_on_a_cluster(progress.job)]:
        cluster.submit(remote, fresh=fresh)


def _follow(launched: Sequence[Progress], watcher: Watcher, *, fresh: bool, wait: bool) -> None:
    """Train the local jobs, and with `wait` follow the submitted ones."""
    remote = [progress for progress in launched if is_on_a_cluster(progress.job) and wait]
    for progress in remote:
        watcher(progress)
    train_here([progress for progress in launched if not is_on_a_cluster(progress.job)], watcher, fresh=fresh)
    try:
        cluster.follow(remote, watcher)
    except KeyboardInterrupt:  # The jobs keep running, and the caller gets their status.
        for progress in remote:
            progress.is_interrupted = progress.is_live


def update(launched: Sequence[Progress], watcher: Watcher) -> None:
    """Read each run's state again: another process may have trained or dropped it."""
    folders = [RunFolder(progress.job.directory) for progress in launched]
    for progress, state in zip(launched, states(folders), strict=True):
        was_waiting = progress.is_waiting
        progress.take(state)
        progress.refresh()
        if was_waiting and not state.is_waiting and not state.is_live:
            watcher(progress)
