"""How far a planned run has already come, and so what a launch would do with it."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

from rlrun.store.folder import RunFolder
from rlrun.store.job import Job

Action = Literal["start", "resume", "retry", "skip"]


class Standing(NamedTuple):
    action: Action = "start"
    state: str | None = None
    """As `rlrun status` gives it; None for a run that has no folder yet."""
    saved_step: int = 0


NEW = Standing()


def standing_of(job: Job, *, fresh: bool) -> Standing:
    if not os.path.isdir(job.directory):
        return NEW
    state, saved = RunFolder(job.directory).state().state, job.command.marker.saved_step(job.directory)
    steps = job.facts.steps
    action: Action
    if fresh:
        action = "start"
    elif state == "running" or 0 < steps < saved or (state == "done" and steps <= saved):
        action = "skip"
    elif state == "failed":
        action = "retry"
    else:
        action = "resume" if saved else "start"
    return Standing(action, state, saved)
