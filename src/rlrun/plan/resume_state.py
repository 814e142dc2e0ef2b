"""How far a planned run has already come, and so what a launch would do with it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rlrun import launch
from rlrun.runtime.state import Phase
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import has_reached_its_end
from rlrun.store.job import Job

Action = Literal["start", "resume", "retry", "skip"]


class ResumeState(NamedTuple):
    """What a launch would do with a run, given its folder."""

    action: Action = "start"
    state: Phase | None = None
    """None for a run that has no folder yet."""
    saved_step: int = 0


NEW = ResumeState()


def resume_states(jobs: Sequence[Job], *, fresh: bool, ask_schedulers: bool) -> list[ResumeState]:
    """Return each job's resume state. Only its scheduler knows of a job that ended without recording it."""
    folders = [RunFolder(job.directory) for job in jobs if os.path.isdir(job.directory)]
    states = launch.states(folders) if ask_schedulers else [folder.state() for folder in folders]
    found = {folder.path: state.state for folder, state in zip(folders, states, strict=True)}
    return [_resume_state(job, found[job.directory], fresh=fresh) if job.directory in found else NEW for job in jobs]


def _resume_state(job: Job, state: Phase, *, fresh: bool) -> ResumeState:
    saved = job.command.marker.saved_step(job.directory)
    if fresh:
        return ResumeState("start", state, saved)
    if RunFolder(job.directory).is_taken(state):
        return ResumeState("skip", state, saved)
    if has_reached_its_end(job):
        return ResumeState("skip", "done", saved)
    if state == "failed":
        return ResumeState("retry", state, saved)
    return ResumeState("resume" if saved else "start", state, saved)
