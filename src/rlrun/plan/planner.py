"""Compose, probe, translate and check every point of a request."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlrun import backends, launch
from rlrun.config.catalog import Catalog
from rlrun.config.compose import Composed, Composer
from rlrun.config.layers import REMOVED
from rlrun.config.overrides import Override, spell
from rlrun.config.resolve import with_run_dir
from rlrun.config.sweep import Sweep, expand
from rlrun.envs import hub_data
from rlrun.findings import Finding, Level, RlrunError, by_severity, count, error, note
from rlrun.memory.estimate import Estimate
from rlrun.plan import branching, inert_axes, limits, moving, offline, own_env, rules, silence, tracking
from rlrun.plan.history import History
from rlrun.plan.identity import run_id
from rlrun.plan.memory import Advisor
from rlrun.plan.probe import Probe
from rlrun.plan.standing import NEW, Standing, standings
from rlrun.store.job import Job
from rlrun.store.original import read_original
from rlrun.store.sweeps import SweepTag


@dataclass(frozen=True)
class Request:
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
    """Put each run before its framework's own parser."""
    original: str | None = None
    """The run, or its `run.json`, that the overrides are applied to."""
    allow_changed_code: bool = False


@dataclass(frozen=True)
class PlannedRun:
    job: Job
    composed: Composed
    varied: Sequence[Override]
    """This point's value on each axis that varies."""
    findings: Sequence[Finding]
    standing: Standing = NEW
    memory: Estimate | None = None

    @property
    def has_errors(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {
            **self.job.to_json(),
            "dir": str(self.job.directory),
            "varied": {axis.key: axis.value for axis in self.varied},
            "action": self.standing.action,
            "memory": self.memory and self.memory.to_json(),
            "gpu_hours": limits.gpu_hours([self.job.run]) if self.job.run.launcher.time else None,
            "findings": findings,
        }


@dataclass(frozen=True)
class Plan:
    runs: Sequence[PlannedRun] = ()
    findings: Sequence[Finding] = ()
    """Those of the whole sweep or command line."""

    @property
    def sweep(self) -> SweepTag | None:
        return self.runs[0].job.sweep if self.runs else None

    def to_train(self) -> list[Job]:
        """The runs that are neither finished nor under way."""
        return [run.job for run in self.runs if run.standing.action != "skip"]

    def all_findings(self) -> Sequence[Finding]:
        return by_severity([*self.findings, *(finding for run in self.runs for finding in run.findings)])

    def is_refused(self, *, launching: bool, strict: bool = False) -> bool:
        refusing: dict[Level, bool] = {"error": True, "needs": launching, "warning": strict, "note": False}
        return any(refusing[finding.level] for finding in self.all_findings())

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [run.to_json() for run in self.runs],
            "findings": [finding.to_json() for finding in self.findings],
        }


def open_catalog(config_dirs: Sequence[str] = ()) -> Catalog:
    return Catalog.discover(config_dirs, backends.preset_folders())


def make_plan(request: Request, *, use_network: bool = False) -> Plan:
    """Bad input gives a plan with errors, not an exception.

    `use_network` is for a launch: models and jobs are looked up, hub data is fetched, and the reward is tried.
    """
    try:
        catalog = open_catalog(request.config_dirs)
        sweep = expand(request.overrides, catalog, multirun=request.multirun)
        replay = read_original(request.original, catalog, lambda: run_root(None, request.config_dirs))
        composer = Composer(catalog, apply_variables=request.from_env, replay=replay)
    except RlrunError as problem:
        return Plan((), by_severity(problem.findings))
    probe = Probe(use_network=use_network, is_offline=composer.site.content.offline)
    advisor = Advisor()
    points: list[PlannedRun] = []
    findings = [*sweep.findings, *composer.findings]
    for point in sweep.points():
        try:
            points.append(_plan_run(composer.compose(point), sweep, probe, advisor, request))
        except RlrunError as problem:
            findings += problem.findings
    runs = _distinct(points)
    if sweep.name or sweep.axes:
        tag = SweepTag.of(sweep.name or "sweep", (run.job.id for run in runs), sweep.varied)
        runs = [replace(run, job=replace(run.job, sweep=tag)) for run in runs]
    so_far = standings([run.job for run in runs], fresh=request.fresh, ask_schedulers=use_network)
    past = History(
        [run.job for run in runs], replay, fresh=request.fresh, allow_changed_code=request.allow_changed_code
    )
    runs = [
        replace(run, standing=now, findings=by_severity([*run.findings, *past.check(run.job, run.composed, now)]))
        for run, now in zip(runs, so_far, strict=True)
    ]
    findings += [*_same_runs(points, runs), *inert_axes.check(points)]
    findings += limits.check([job.run for job in Plan(runs).to_train()], composer.site, yes=request.yes)
    # A download is not worth the wait for a launch that is refused anyway.
    if not (use_network and probe.envs.unfetched) or Plan(runs, findings).is_refused(launching=True):
        return _silenced(_asked_of_frameworks(runs) if request.deep else runs, findings)
    try:
        for name, key in probe.envs.unfetched.items():
            hub_data.download(name, key)
    except RlrunError as problem:
        return _silenced(runs, [*findings, *problem.findings])
    return make_plan(request, use_network=True)


def plan_one(request: Request) -> PlannedRun:
    """The request's one run, even if it would be refused."""
    plan = make_plan(request)
    if not plan.runs:
        raise RlrunError(*plan.findings)
    if len(plan.runs) > 1:
        pins = shlex.join(axis.text for axis in plan.runs[0].varied)
        message = f"This takes one run, but the sweep has {len(plan.runs):,}. Choose one, as by adding {pins}."
        raise RlrunError(error("several-runs", message, *(axis.key for axis in plan.runs[0].varied)))
    return plan.runs[0]


def run_root(given: str | None, config_dirs: Sequence[str]) -> Path:
    """The folder that was named, or else the one that a bare `train` writes to."""
    root = given or Composer(open_catalog(config_dirs)).compose([]).run.run.root
    return Path(os.path.abspath(os.path.expanduser(root)))


def _plan_run(composed: Composed, sweep: Sweep, probe: Probe, advisor: Advisor, request: Request) -> PlannedRun:
    backend = backends.get(composed.run.backend.name)
    origin = probe.origin(composed.run)
    composed = branching.with_origin(own_env.settle(composed, backend), origin)
    run = composed.run
    if "model.tokenizer" in composed.before_site and not rules.has(
        run.backend.name, "model.tokenizer", run.model.tokenizer, run.backend.version
    ):
        # The site lists it for another backend.
        run = run.model_copy(
            update={"model": run.model.model_copy(update={"tokenizer": composed.before_site["model.tokenizer"]})}
        )
        composed = replace(composed, run=run)
    facts = probe.facts(composed, backend)
    identity = run_id(run, backend, facts, composed.before_site)
    directory = Path(run.run.root, identity)
    given = with_run_dir(probe.described(run), str(directory))
    start = branching.plan_start(origin, replace(composed, run=given), facts, directory, fresh=request.fresh)
    run = start.as_trained(given, directory)
    command = backend.translate(run, facts, directory)
    specific = list(backend.check(run, facts))
    # Where a backend has its own word on a matter, that is the truer one.
    covered = {(finding.code, finding.keys[:1]) for finding in specific}
    general = [
        finding
        for finding in rules.check(run, backend, facts)
        if (finding.code, finding.keys[:1]) not in covered or finding.level == "error"
    ]
    memory, shortages = advisor.assess(run, backend, facts)
    findings = by_severity(
        [
            *composed.findings,
            *start.findings,
            *general,
            *moving.check(composed, allow_left_behind=request.allow_left_behind),
            *rules.unused_weights(composed, command),
            *specific,
            *shortages,
            *probe.shape_mismatch(run),
            *probe.envs.check(run, backend),
            *launch.check(run, command, facts),
            *tracking.check(run, backend),
            *probe.unmet([*launch.needs(run, start.needs(backend.needs(run))), *tracking.needs(run)]),
        ]
    )
    if probe.is_offline:
        findings = by_severity(offline.without_downloads(finding, run) for finding in findings)
    place = _place(composed, sweep.axes)
    labels = [
        f"{axis.key.rpartition('.')[2]}={spell(axis.value)}" for axis in place if axis.key not in ("model", "env")
    ]
    name = run.run.name or "-".join([run.model.name, run.env.name, *branching.labels(run, sweep.axes), *labels])
    overrides = [override.text for override in composed.overrides]
    job = Job(identity, name, directory, given, facts, command, overrides, parent=start.parent, source=start.source)
    job = replace(job, companion=tracking.companion(run, directory))
    findings = by_severity([*findings, *probe.length_findings(composed, backend, job, fresh=request.fresh)])
    varied = [axis for axis in place if axis.key in sweep.varied]
    return PlannedRun(replace(job, composition=composed.composition), composed, varied, findings, memory=memory)


def _place(composed: Composed, axes: Sequence[str]) -> list[Override]:
    """A point's value on each axis. Where it gives none, it has the presets' value."""
    given = {override.key: override for override in composed.overrides if override.value is not REMOVED}
    settings = composed.settings
    return [given.get(key) or Override(key, settings.get(f"{key}.name") or settings.get(key)) for key in axes]


def _same_runs(points: Sequence[PlannedRun], runs: Sequence[PlannedRun]) -> Iterator[Finding]:
    if len(runs) < len(points):
        message = (
            f"The sweep's {len(points):,} points are {count(len(runs), 'distinct run')}; each is trained once, "
            "to its greatest length."
        )
        yield note("same-run", message)


def _asked_of_frameworks(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    from rlrun.plan import deep

    # The command of a run that is refused already may be one that nobody meant.
    found = deep.check([run.job for run in runs if not run.has_errors])
    return [replace(run, findings=by_severity([*run.findings, *found.get(run.job.id, ())])) for run in runs]


def _silenced(runs: Sequence[PlannedRun], findings: Sequence[Finding]) -> Plan:
    """What is said of the whole sweep is silenced only if each of its runs asks for that."""
    asked = [set(run.job.run.run.silence) for run in runs]
    if not any(asked):
        return Plan(runs, by_severity(findings))
    findings = [*findings, *silence.misspelt(set.union(*asked), Plan(runs, findings).all_findings())]
    quiet = [
        replace(run, findings=silence.audible(run.findings, codes)) for run, codes in zip(runs, asked, strict=True)
    ]
    return Plan(quiet, by_severity(silence.audible(findings, set.intersection(*asked))))


def _distinct(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """One run for each folder. A refused twin is the one that is kept, so that its errors are seen."""

    def priority(run: PlannedRun) -> tuple[bool, int]:
        return run.has_errors, run.job.facts.steps

    by_folder: dict[Path, PlannedRun] = {}
    for run in runs:
        by_folder[run.job.directory] = max(by_folder.get(run.job.directory, run), run, key=priority)
    return list(by_folder.values())
