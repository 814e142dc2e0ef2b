"""Getting jobs frozen and run: here, on SLURM or on a Ray cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from rlrun.launch import cluster
from rlrun.launch.checks import check, needs
from rlrun.launch.foreground import train_here
from rlrun.launch.inputs import download, pin
from rlrun.launch.registry import LAUNCHERS, SCHEDULERS
from rlrun.launch.status import Progress, Watcher, cancel, states
from rlrun.store.code import Checkouts
from rlrun.store.job import Job
from rlrun.store.launch_spec import container_runtime

__all__ = [
    "SCHEDULERS",
    "Progress",
    "Watcher",
    "cancel",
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
    jobs: Sequence[Job], watcher: Watcher, *, fresh: bool, wait: bool, allow_changed_code: bool = False
) -> list[Progress]:
    """Freeze and start the jobs. Local ones are always followed to their end, and a cluster's only with `wait`."""
    checkouts = Checkouts()
    if allow_changed_code and not fresh:
        for job in jobs:
            checkouts.allow(job)
    launched = [Progress(job) for job in pin(jobs, fresh=fresh)]
    remote = [progress for progress in launched if is_on_a_cluster(progress.job)]
    if remote:
        cluster.submit(remote, fresh=fresh)
    if wait:
        for progress in remote:
            watcher(progress)
    train_here([progress for progress in launched if not is_on_a_cluster(progress.job)], watcher, fresh=fresh)
    if wait:
        with contextlib.suppress(KeyboardInterrupt):  # The jobs keep running, and the caller gets their status.
            cluster.follow(remote, watcher)
    return launched


def was_interrupted(results: Sequence[Progress], *, wait: bool) -> bool:
    followed = (result for result in results if wait or not is_on_a_cluster(result.job))
    return any(result.is_live or result.state == "cancelled" for result in followed)


def is_on_a_cluster(job: Job) -> bool:
    return job.run.launcher.name in SCHEDULERS


def preview(jobs: Sequence[Job]) -> list[str]:
    images = dict.fromkeys((job.run.backend.container, container_runtime(job.run)) for job in jobs)
    lines = [f"# The trainer runs in {image}, through {runtime}." for image, runtime in images if image]
    for name, launcher in LAUNCHERS.items():
        lines += launcher.preview([job for job in jobs if job.run.launcher.name == name])
    return lines
