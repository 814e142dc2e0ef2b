"""Plan every point of a request, and check what concerns them all."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rlrun import backends, launch
from rlrun.backends.base import Backend, Facts
from rlrun.config.catalog import Catalog
from rlrun.config.compose import Composed, Composer
from rlrun.config.layers import REMOVED
from rlrun.config.overrides import Override, format_value
from rlrun.config.resolve import with_run_dir
from rlrun.config.schema import Run
from rlrun.config.sweep.expand import Sweep, expand
from rlrun.envs import hub_data
from rlrun.findings import Finding, RlrunError, by_severity, count, did_you_mean, error, note, warning
from rlrun.plan import branching, identity, native_env
from rlrun.plan.checks import config, env, no_effect, site, wandb
from rlrun.plan.checks.memory import Advisor
from rlrun.plan.checks.resume import History
from rlrun.plan.probe import Probe
from rlrun.plan.resume_state import resume_states
from rlrun.plan.types import Plan, PlannedRun, Request
from rlrun.store.job import Job
from rlrun.store.replay import read_original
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
    so_far = resume_states([run.job for run in runs], fresh=request.fresh, ask_schedulers=use_network)
    past = History(
        [run.job for run in runs], replay, fresh=request.fresh, allow_changed_code=request.allow_changed_code
    )
    runs = [
        replace(run, resume_state=now, findings=by_severity([*run.findings, *past.check(run.job, run.composed, now)]))
        for run, now in zip(runs, so_far, strict=True)
    ]
    findings += [*_same_runs(points, runs), *no_effect.check_axes(points)]
    findings += site.check_gpu_hours(Plan(runs).costs(), composer.site, yes=request.yes)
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
    findings = [*findings, *misspelt(set.union(*asked), Plan(runs, findings).all_findings())]
    quiet = [replace(run, findings=audible(run.findings, codes)) for run, codes in zip(runs, asked, strict=True)]
    return Plan(quiet, by_severity(audible(findings, set.intersection(*asked))))


def _distinct(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """One run for each folder. A refused twin is the one that is kept, so that its errors are seen."""

    def priority(run: PlannedRun) -> tuple[bool, int]:
        return run.has_errors, run.job.facts.steps

    by_folder: dict[Path, PlannedRun] = {}
    for run in runs:
        by_folder[run.job.directory] = max(by_folder.get(run.job.directory, run), run, key=priority)
    return list(by_folder.values())


def plan_point(composed: Composed, sweep: Sweep, probe: Probe, advisor: Advisor, request: Request) -> PlannedRun:
    backend = backends.get(composed.run.backend.name)
    origin = probe.origin(composed.run)
    composed = branching.with_origin(native_env.settle(composed, backend), origin)
    composed = _without_foreign_tokenizer(composed)
    run = composed.run
    newest = probe.facts(composed, backend)
    run_id, facts = identity.identify(composed, backend, newest, fresh=request.fresh)
    directory = Path(run.run.root, run_id)
    given = with_run_dir(probe.described(run), str(directory))
    start = branching.plan_start(origin, replace(composed, run=given), facts, directory, fresh=request.fresh)
    run = start.as_trained(given, directory)
    command = backend.translate(run, facts, directory)
    general, specific = _rules(run, backend, facts)
    memory, shortages = advisor.assess(run, backend, facts)
    findings = by_severity(
        [
            *composed.findings,
            *start.findings,
            *identity.check_earlier_reward(run.env.reward, newest, facts),
            *general,
            *config.check_left_behind(composed, allow_left_behind=request.allow_left_behind),
            *config.unused_weights(composed, command),
            *specific,
            *shortages,
            *probe.shape_mismatch(run),
            *probe.envs.check(run, backend),
            *env.check_prompt_lengths(run, facts),
            *launch.check(run, command, facts),
            *wandb.check(run, backend),
            *probe.unmet([*launch.needs(run, start.needs(backend.needs(run))), *wandb.needs(run)]),
        ]
    )
    if probe.is_offline:
        findings = by_severity(site.without_downloads(finding, run) for finding in findings)
    place = _place(composed, sweep.axes)
    name = _name(run, place, sweep.axes)
    overrides = [override.text for override in composed.overrides]
    job = Job(run_id, name, directory, given, facts, command, overrides, parent=start.parent, source=start.source)
    job = replace(job, companion=wandb.companion(run, directory))
    findings = by_severity([*findings, *probe.length_findings(composed, backend, job, fresh=request.fresh)])
    varied = [axis for axis in place if axis.key in sweep.varied]
    return PlannedRun(replace(job, composition=composed.composition), composed, varied, findings, memory=memory)


def _without_foreign_tokenizer(composed: Composed) -> Composed:
    """The site may list a tokenizer for another backend than this run's."""
    run, key = composed.run, "model.tokenizer"
    if key not in composed.before_site or config.has(run.backend.name, key, run.model.tokenizer, run.backend.version):
        return composed
    model = run.model.model_copy(update={"tokenizer": composed.before_site[key]})
    return replace(composed, run=run.model_copy(update={"model": model}))


def _rules(run: Run, backend: Backend, facts: Facts) -> tuple[list[Finding], list[Finding]]:
    """The general findings and the backend's. Where it has its own word on a matter, that is the truer one."""
    specific = list(backend.check(run, facts))
    covered = {(finding.code, finding.keys[:1]) for finding in specific}
    general = [
        finding
        for finding in config.check(run, backend, facts)
        if (finding.code, finding.keys[:1]) not in covered or finding.level == "error"
    ]
    return general, specific


def _name(run: Run, place: Sequence[Override], axes: Sequence[str]) -> str:
    labels = [
        f"{axis.key.rpartition('.')[2]}={format_value(axis.value)}"
        for axis in place
        if axis.key not in ("model", "env")
    ]
    return run.run.name or "-".join([run.model.name, run.env.name, *branching.labels(run, axes), *labels])


def _place(composed: Composed, axes: Sequence[str]) -> list[Override]:
    """A point's value on each axis. Where it gives none, it has the presets' value."""
    given = {override.key: override for override in composed.overrides if override.value is not REMOVED}
    settings = composed.settings
    return [given.get(key) or Override(key, settings.get(f"{key}.name") or settings.get(key)) for key in axes]


def audible(findings: Sequence[Finding], silenced: Collection[str]) -> Sequence[Finding]:
    """What would stop a launch is always shown."""
    return tuple(found for found in findings if found.level in ("error", "needs") or found.code not in silenced)


def misspelt(silenced: Collection[str], findings: Sequence[Finding]) -> Iterator[Finding]:
    """A backend from another package has codes of its own, so one that was found is known."""
    if not (unmatched := set(silenced).difference(finding.code for finding in findings)):
        return
    from rlrun import codes  # Most plans have no use for these files.

    for code in sorted(unmatched - codes.known()):
        hint = did_you_mean(code, codes.known()) or " A finding's code follows its level."
        yield warning("unknown-code", f"run.silence has {code}, which is no finding's code.{hint}", "run.silence")
