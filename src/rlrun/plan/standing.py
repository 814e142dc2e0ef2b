"""How far a planned run has already come, and so what a launch would do with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rlrun.runtime.state import Phase
from rlrun.store.folder import RunFolder
from rlrun.store.job import Job

Action = Literal["start", "resume", "retry", "skip"]


class Standing(NamedTuple):
    action: Action = "start"
    state: Phase | None = None
    """None for a run that has no folder yet."""
    saved_step: int = 0


NEW = Standing()


def standings(jobs: Sequence[Job], *, fresh: bool) -> list[Standing]:
    folders = [RunFolder(job.directory) for job in jobs if os.path.isdir(job.directory)]
    states = {folder.path: folder.state().state for folder in folders}
    return [_standing(job, states[job.directory], fresh) if job.directory in states else NEW for job in jobs]


def _standing(job: Job, state: Phase, fresh: bool) -> Standing:
    steps, saved = job.facts.steps, job.command.marker.saved_step(job.directory)
    if fresh:
        return Standing("start", state, saved)
    if state == "running":
        return Standing("skip", state, saved)
    if 0 < steps < saved or (0 < steps == saved and state == "done"):
        return Standing("skip", "done", saved)
    return Standing("retry" if state == "failed" else "resume" if saved else "start", state, saved)
