"""Plan every point of a request, and check what concerns them all."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rlrun import backends
from rlrun.config.catalog import Catalog
from rlrun.config.compose import Composer
from rlrun.config.sweep import expand
from rlrun.envs import hub_data
from rlrun.findings import Finding, RlrunError, by_severity, count, error, note
from rlrun.plan import inert_axes, limits, silence
from rlrun.plan.history import History
from rlrun.plan.memory import Advisor
from rlrun.plan.point import plan_point
from rlrun.plan.probe import Probe
from rlrun.plan.standing import standings
from rlrun.plan.types import Plan, PlannedRun, Request
from rlrun.store.original import read_original
from rlrun.store.sweeps import SweepTag

__all__ = ["Plan", "PlannedRun", "Request", "make_plan", "open_catalog", "plan_one", "run_root"]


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
            points.append(plan_point(composer.compose(point), sweep, probe, advisor, request))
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
    findings += limits.check(Plan(runs).costs(), composer.site, yes=request.yes)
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
