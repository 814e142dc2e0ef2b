"""Starting jobs: all at once, or a halving's round by round."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rlrun.findings import RlrunError
from rlrun.launch import background, cluster, halving
from rlrun.launch.foreground import train_here
from rlrun.launch.registry import SCHEDULERS
from rlrun.launch.status import Progress, Watcher, states
from rlrun.runtime.limits import Limits, Stop, SweepLimits
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import enrol, freeze, load_job
from rlrun.store.job import Job


def is_on_a_cluster(job: Job) -> bool:
    return job.run.launcher.name in SCHEDULERS


def start(launched: Sequence[Progress], watcher: Watcher, *, fresh: bool, wait: bool) -> None:
    _submit(launched, fresh=fresh)
    _follow(launched, watcher, fresh=fresh, wait=wait)


def freeze_for_later(launched: Sequence[Progress], *, fresh: bool, stop: Stop | None = None) -> None:
    """Freeze the runs that are not under way, so that another process can start them."""
    folders = [RunFolder(progress.job.directory) for progress in launched]
    taken = [folder for folder, state in zip(folders, states(folders), strict=True) if folder.is_taken(state.state)]
    if fresh and taken:
        raise RlrunError(cluster.under_its_job(taken[0].path))
    for progress, folder in zip(launched, folders, strict=True):
        if folder in taken:
            enrol(progress.job)
        else:
            freeze(progress.job, fresh=fresh, stop=stop)


def run_halving(sweep: SweepLimits, launched: Sequence[Progress], watcher: Watcher, *, wait: bool) -> None:
    """Train the rounds that are left. On a cluster, start only the next unless `wait`, and arrange for the rest."""
    assert sweep.halving
    known, before = {progress.job.directory: progress for progress in launched}, None
    while True:
        now = halving.standing(sweep.halving)
        halving.record_drops(now.dropped)
        update(launched, watcher)
        # If a round changed nothing, its runs cannot be started.
        if not now.due or now == before:
            for progress in launched:
                if progress.is_waiting:
                    progress.remark = f"its halving cannot go on: {now.halt or 'a round could not be started'}"
            return
        before = now
        known |= {run: Progress(load_job(RunFolder(run))) for run in now.due if run not in known}
        due = [known[run].renewed(known[run].job.within(sweep, now.step)) for run in now.due]
        _submit(due, fresh=False)
        is_remote = all(is_on_a_cluster(progress.job) for progress in due)
        if is_remote and (now.step < sweep.halving.rounds[-1] or not _are_queued(due)):
            _arrange_next_round(sweep, due, wait=wait)
        if is_remote and not wait:
            return
        _follow(due, watcher, fresh=False, wait=True)
        if any(progress.is_interrupted for progress in due):
            return


def _are_queued(due: Sequence[Progress]) -> bool:
    """Tell whether each run is on its way to this round's end. One may still be ending the round before."""
    return not any(one.awaits_room or Limits.read(one.job.directory).until != one.job.limits.until for one in due)


def _arrange_next_round(sweep: SweepLimits, due: Sequence[Progress], *, wait: bool) -> None:
    """Leave it to the scheduler, so that it outlives this machine's login too, or else to a process of this machine."""
    job, live = due[0].job, [progress.job_id for progress in due if progress.job_id and progress.is_live]
    command, log = background.command([job.directory]), Path(sweep.file).with_suffix(".log")
    is_one_kind = {progress.job.run.launcher.name for progress in due} == {job.run.launcher.name}
    if not (is_one_kind and live and SCHEDULERS[job.run.launcher.name].run_after(live, job, command, log)) and not wait:
        background.spawn([*command, "--wait"], log)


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
        if was_waiting and state.stopped_by == "halving":
            watcher(progress)
