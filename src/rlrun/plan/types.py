"""The planner's input and output, with how far each planned run has already come."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rlrun import launch
from rlrun.config.compose import Composed
from rlrun.config.overrides import Override
from rlrun.findings import Finding, Level, by_severity
from rlrun.memory.estimate import Estimate
from rlrun.plan import costs
from rlrun.plan.precedent import Rate
from rlrun.runtime.limits import SweepLimits
from rlrun.runtime.state import Phase
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import has_reached_its_end, stays_stopped
from rlrun.store.job import Job
from rlrun.store.sweeps import SweepTag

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


@dataclass(frozen=True, kw_only=True)
class Request:
    """The overrides and flags of one `train` command."""

    overrides: Sequence[str] = ()
    multirun: bool = False
    config_dirs: Sequence[str] = ()
    from_env: bool = False
    allow_left_behind: bool = False
    fresh: bool = False
    """The launch will start every run over, so none counts as trained."""
    yes: bool = False
    """Go over the site's limit on GPU-hours."""
    deep: bool = False
    """Check each run with its framework's own parser."""
    from_run: str | None = None
    """The run, or its `run.json`, that the overrides are applied to."""
    allow_changed_code: bool = False


@dataclass(frozen=True)
class PlannedRun:
    """One run of a plan: the job to launch, and what the checks found."""

    job: Job
    composed: Composed
    varied: Sequence[Override]
    """This point's value on each axis that varies."""
    findings: Sequence[Finding]
    resume_state: ResumeState = NEW
    memory: Estimate | None = None
    rate: Rate | None = None

    @property
    def has_errors(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    @property
    def cost(self) -> costs.Cost:
        return costs.Cost.of(self.job.run, self.job.facts.steps, self._first_step)

    @property
    def expected_gpu_hours(self) -> float | None:
        """What the launch will probably spend on it, going by earlier runs. In a halving, that is on average."""
        steps, sweep = self.job.facts.steps, self.job.sweep_limits
        if self.rate is None or not steps:
            return None
        left = sweep.halving.steps_after(self._first_step) if sweep and sweep.halving else steps - self._first_step
        return 0.0 if self.resume_state.action == "skip" else self.rate.gpu_hours * left

    @property
    def _first_step(self) -> int:
        return 0 if self.resume_state.action == "start" else self.resume_state.saved_step

    def with_findings(self, findings: Iterable[Finding]) -> PlannedRun:
        added = list(findings)
        return replace(self, findings=by_severity([*self.findings, *added])) if added else self

    def to_json(self) -> dict[str, Any]:
        return {
            **self.job.to_json(),
            "dir": str(self.job.directory),
            "varied": {axis.key: axis.value for axis in self.varied},
            "action": self.resume_state.action,
            "memory": self.memory and self.memory.to_json(),
            "gpu_hours": self.cost.gpu_hours if self.job.run.launcher.time else None,
            "expected_gpu_hours": self.expected_gpu_hours,
            "findings": [finding.to_json() for finding in self.findings],
        }


@dataclass(frozen=True)
class Plan:
    """The distinct runs of a request, checked and ready to launch unless a finding refuses them."""

    runs: Sequence[PlannedRun] = ()
    findings: Sequence[Finding] = ()
    """Those of the whole sweep or command line."""

    @property
    def sweep(self) -> SweepTag | None:
        return self.runs[0].job.sweep if self.runs else None

    @property
    def limits(self) -> SweepLimits | None:
        return self.runs[0].job.sweep_limits if self.runs else None

    def to_train(self) -> list[Job]:
        """Return the jobs that are neither finished nor under way."""
        return [run.job for run in self.runs if run.resume_state.action != "skip"]

    def costs(self) -> list[costs.Cost]:
        """Return the costs of the runs that are left. In a halving, the first stand for those that will go on."""
        left = [run.cost for run in self.runs if run.resume_state.action != "skip"]
        if not (halving := self.limits and self.limits.halving):
            return left
        going_on = [len(left) * size // halving.sizes[0] for size in halving.sizes[1:]]
        later = (sum(place < runs for runs in going_on) for place in range(len(left)))
        return [cost._replace(allocations=cost.allocations + more) for cost, more in zip(left, later, strict=True)]

    def all_findings(self) -> Sequence[Finding]:
        return by_severity([*self.findings, *(finding for run in self.runs for finding in run.findings)])

    def is_refused(self, *, launching: bool, strict: bool = False) -> bool:
        refusing: dict[Level, bool] = {"error": True, "needs": launching, "warning": strict, "note": False}
        return any(refusing[finding.level] for finding in self.all_findings())

    def to_json(self) -> dict[str, Any]:
        document = self.to_lazy_json()
        return document | {"runs": list(document["runs"])}

    def to_lazy_json(self) -> dict[str, Any]:
        """Return the JSON with the runs as an iterator: in JSON a sweep takes more memory than its plan."""
        halving = self.limits and self.limits.halving
        return {
            "runs": (run.to_json() for run in self.runs),
            **({"halving": {"steps": list(halving.rounds), "settings": halving.sizes}} if halving else {}),
            "findings": [finding.to_json() for finding in self.findings],
        }


def _resume_state(job: Job, state: Phase, *, fresh: bool) -> ResumeState:
    saved = job.command.marker.saved_step(job.directory)
    if fresh:
        return ResumeState("start", state, saved)
    if RunFolder(job.directory).is_taken(state):
        return ResumeState("skip", state, saved)
    if has_reached_its_end(job):
        return ResumeState("skip", "done", saved)
    if state == "stopped" and stays_stopped(job):
        return ResumeState("skip", state, saved)
    if state == "failed":
        return ResumeState("retry", state, saved)
    return ResumeState("resume" if saved else "start", state, saved)
