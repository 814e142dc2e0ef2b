"""Getting jobs frozen and run: here, on SLURM or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from rlrun.launch import background, rounds
from rlrun.launch.checks import check, needs
from rlrun.launch.inputs import download, pin
from rlrun.launch.registry import LAUNCHERS, SCHEDULERS
from rlrun.launch.rounds import is_on_a_cluster
from rlrun.launch.status import Progress, Watcher, cancel, states
from rlrun.runtime.files import make_shared_folder
from rlrun.runtime.limits import WAITING, SweepLimits
from rlrun.store.code import Checkouts
from rlrun.store.folder import RunFolder
from rlrun.store.job import Job
from rlrun.store.launch_spec import container_runtime
from rlrun.store.submissions import writing_to
from rlrun.store.sweeps import SHARED_FOLDER

__all__ = [
    "SCHEDULERS",
    "Progress",
    "Watcher",
    "cancel",
    "carry_on",
    "check",
    "download",
    "is_on_a_cluster",
    "launch",
    "needs",
    "preview",
    "states",
    "was_interrupted",
]


def launch(
    jobs: Sequence[Job],
    watcher: Watcher,
    *,
    fresh: bool,
    wait: bool,
    detach: bool = False,
    allow_changed_code: bool = False,
) -> list[Progress]:
    """Freeze and start the jobs. Local ones are followed to their end unless `detach`, and a cluster's with `wait`."""
    checkouts = Checkouts()
    if allow_changed_code and not fresh:
        for job in jobs:
            checkouts.allow(job)
    launched = [Progress(job) for job in pin(jobs, fresh=fresh)]
    for sweep in {job.sweep_limits.file: job.sweep_limits for job in jobs if job.sweep_limits}.values():
        with writing_to(Path(sweep.file).parent):
            make_shared_folder(Path(sweep.file).parent)
            sweep.write()
    halvings, others = _by_halving(launched)
    for _, own in halvings:
        rounds.freeze_for_later(own, fresh=fresh, stop=WAITING)  # A failed or cancelled run so gets another try.
    if detach and not all(map(is_on_a_cluster, jobs)):
        rounds.freeze_for_later(others, fresh=fresh)
        _detach(launched, [*(progress.job.directory for progress in others), *(sweep.file for sweep, _ in halvings)])
        return launched
    rounds.start(others, watcher, fresh=fresh, wait=wait)
    for sweep, own in halvings:
        if not any(progress.is_interrupted for progress in launched):
            rounds.run_halving(sweep, own, watcher, wait=wait)
    return launched


def carry_on(
    jobs: Sequence[Job], sweeps: Iterable[SweepLimits], watcher: Watcher, *, wait: bool, is_in_a_job: bool
) -> None:
    """Start what an earlier launch froze and left. What has failed or been cancelled since is not tried again."""
    pending = [Progress(job) for job in jobs if RunFolder(job.directory).state().state == "pending"]
    rounds.start(pending, watcher, fresh=False, wait=wait)
    for sweep in sweeps:
        if sweep.halving:
            rounds.run_halving(sweep, [], watcher, wait=wait, is_in_a_job=is_in_a_job)


def was_interrupted(results: Sequence[Progress]) -> bool:
    """Tell whether the launch as a whole was cut short. A sweep is not, by the loss of a few of its runs."""
    cancelled = [RunFolder(result.job.directory) for result in results if result.state == "cancelled"]
    was_cancelled = 2 * len(cancelled) > len(results) or any(one.was_cancelled_with_its_sweep() for one in cancelled)
    return was_cancelled or any(result.is_interrupted for result in results)


def _by_halving(launched: Sequence[Progress]) -> tuple[list[tuple[SweepLimits, list[Progress]]], list[Progress]]:
    """Return each halving with its runs, and the runs that are in none."""
    halvings, others = dict[str, tuple[SweepLimits, list[Progress]]](), []
    for progress in launched:
        if (sweep := progress.job.sweep_limits) and sweep.halving:
            halvings.setdefault(sweep.file, (sweep, []))[1].append(progress)
        else:
            others.append(progress)
    return list(halvings.values()), others


def _detach(launched: Sequence[Progress], paths: Sequence[str | Path]) -> None:
    """Leave frozen runs to a process in the background."""
    first = launched[0].job
    log = first.directory.parent / SHARED_FOLDER / f"{first.sweep.id if first.sweep else first.id}.log"
    background.spawn(background.command(paths), log)
    rounds.update(launched, lambda _: None)
    for progress in launched:
        progress.is_detached = True


def preview(jobs: Sequence[Job]) -> list[str]:
    images = dict.fromkeys((job.run.backend.container, container_runtime(job.run)) for job in jobs)
    lines = [f"# The trainer runs in {image}, through {runtime}." for image, runtime in images if image]
    for name, launcher in LAUNCHERS.items():
        lines += launcher.preview([job for job in jobs if job.run.launcher.name == name])
    return lines
