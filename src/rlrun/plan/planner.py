"""The planning pipeline: resolve, probe, translate and check each point of a request, then check the whole sweep."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rlrun import backends, launch
from rlrun.backends.base import Backend, Facts
from rlrun.config.catalog import Catalog
from rlrun.config.compose import Composed, Composer
from rlrun.config.layers import REMOVED
from rlrun.config.overrides import Override, format_value
from rlrun.config.replay import Replay, is_site_key
from rlrun.config.resolve import with_run_dir
from rlrun.config.schema import Run
from rlrun.config.sweep.design import SEED
from rlrun.config.sweep.expand import Sweep, expand
from rlrun.envs import hub_data
from rlrun.findings import Finding, RlrunError, by_severity, count, did_you_mean, error, note, warning
from rlrun.memory.estimate import Estimate
from rlrun.plan import branching, costs, halving, identity, install, native_env, thinking
from rlrun.plan.checks import config, env, episodes, limits, no_effect, prompts, sets, wandb
from rlrun.plan.checks.memory import MemoryAdvisor
from rlrun.plan.checks.resume import ExistingRuns
from rlrun.plan.precedent import Precedents
from rlrun.plan.probe import Probe, without_downloads
from rlrun.plan.types import Plan, PlannedRun, Request, resume_states
from rlrun.runtime.limits import Halving, Limits, SweepLimits
from rlrun.store.checkpoints import as_trained
from rlrun.store.job import Job
from rlrun.store.sweeps import SHARED_FOLDER, SweepTag, sweeps_of

__all__ = ["Plan", "PlannedRun", "Request", "make_plan", "open_catalog", "plan_one", "run_root"]


@dataclass(frozen=True)
class _Context:
    """What the points of one request share."""

    request: Request
    sweep: Sweep
    replay: Replay | None
    composer: Composer
    probe: Probe
    memory: MemoryAdvisor


class _Probed(NamedTuple):
    """One point, with all that the probe found out about it."""

    id: str
    directory: Path
    run: Run
    """With its folder and its model's shape filled in."""
    facts: Facts
    start: branching.Start
    findings: Sequence[Finding]


def make_plan(request: Request, *, use_network: bool = False) -> Plan:
    """Plan a request. Bad input gives a plan with errors, not an exception.

    `use_network` is for a launch: models and jobs are looked up, hub data is fetched, and the reward is tried.
    """
    try:
        context = _open_context(request, use_network=use_network)
    except RlrunError as problem:
        return Plan((), by_severity(problem.findings))

    points, findings = _plan_points(context)
    try:
        rounds = halving.halving_of(_distinct(points), context.sweep.economy, fresh=request.fresh)
    except RlrunError as problem:
        rounds, findings = None, [*findings, *problem.findings]
    if rounds:
        points, findings = _replan_for(rounds, points, findings, context)
    runs = _with_limits(_tag_sweep(_distinct(points), context), context.sweep, rounds)
    runs = _check_existing_runs(runs, context, ask_schedulers=use_network)
    findings += _check_sweep(points, runs, context)

    # A download is not worth the wait for a launch that is refused anyway.
    unfetched = context.probe.envs.unfetched
    if use_network and unfetched and not Plan(runs, findings).is_refused(launching=True):
        try:
            for name, key in unfetched.items():
                hub_data.download(name, key)
        except RlrunError as problem:
            findings += problem.findings
        else:
            return make_plan(request, use_network=True)  # The fetched rows decide the ids.
    elif request.deep:
        runs = _check_with_frameworks(runs)
    return _without_silenced(runs, findings)


def plan_point(composed: Composed, context: _Context) -> PlannedRun:
    """Plan one point of a sweep: resolve, probe, translate, check."""
    backend = backends.get(composed.run.backend.name)
    origin = context.probe.origin(composed.run)
    found = context.probe.installs.find(composed)
    composed = _resolve(composed, backend, origin, found)
    composed, probed = _probe(composed, backend, origin, found, context)
    coordinates = _coordinates(composed, context.sweep.axes)
    job = _translate(composed, probed, backend, coordinates)
    memory, findings = _check(composed, probed, job, backend, context)
    varied = [axis for axis in coordinates if axis.key in context.sweep.varied]
    return PlannedRun(job, composed, varied, findings, memory=memory)


def plan_one(request: Request) -> PlannedRun:
    """Plan a request that must be a single run, and return that run even if it would be refused."""
    plan = make_plan(request)
    if not plan.runs:
        raise RlrunError(*plan.findings)
    if len(plan.runs) > 1:
        axes = plan.runs[0].varied
        message = f"This takes one run, but the sweep has {len(plan.runs):,}."
        keys, fix = [axis.key for axis in axes], [axis.text for axis in axes]
        raise RlrunError(error("several-runs", message, *keys, fix=fix, otherwise="the values of another run"))
    return plan.runs[0]


def open_catalog(config_dirs: Sequence[str] = ()) -> Catalog:
    return Catalog.discover(config_dirs, backends.preset_folders())


def run_root(given: str | None, config_dirs: Sequence[str]) -> Path:
    """Return the folder that was named, or else the one that a bare `train` writes to."""
    root = given or Composer(open_catalog(config_dirs)).compose([]).run.run.root
    return Path(os.path.abspath(os.path.expanduser(root)))


def _resolve(composed: Composed, backend: Backend, origin: branching.Origin | None, found: install.Found) -> Composed:
    """Decide what composition left open: the env, the install, the parent's step, the tokenizer and thinking."""
    composed = native_env.choose_env(composed, backend)
    run, key = composed.run, "model.tokenizer"
    if found.installed:
        run = run.with_installed(found.installed)
    if origin:  # The parent's id and step, and no path, go into the branch's id.
        run = run.with_values({branching.KEY: origin.reference})
    from_site = key in composed.before_site
    cell = backend.support_of(run).get(key) if from_site else None
    if cell and not cell.covers(key, run.model.tokenizer):
        run = run.with_values({key: composed.before_site[key]})  # The site lists it for another backend.
    return thinking.choose_thinking(replace(composed, run=run), backend, found.from_source)


def _probe(
    composed: Composed,
    backend: Backend,
    origin: branching.Origin | None,
    found: install.Found,
    context: _Context,
) -> tuple[Composed, _Probed]:
    """Read the run's inputs, whose contents give its id and folder, and find the weights that it starts from."""
    probe, fresh = context.probe, context.request.fresh
    current = probe.facts(composed, backend)
    findings = [*found.findings, *install.check_version(composed, backend)]
    if found.from_source and (fresh or not identity.began_without_install(composed, backend, current)):
        composed, current = install.with_install_in_id(composed, backend, current, found.from_source)
    # Keys that the doctor or a job has read come and go, and the id must stay.
    for_id = replace(composed, run=composed.run.with_installed(found.from_source)) if found.installed else composed
    run_id, facts = identity.identify(for_id, backend, current, fresh=fresh)
    directory = Path(composed.run.run.root, run_id)
    run = with_run_dir(probe.with_shape(composed.run), str(directory))
    start = branching.plan_start(origin, replace(composed, run=run), facts, directory, fresh=fresh)
    findings += [*start.findings, *identity.check_earlier_reward(run.env.reward, current, facts)]
    return composed, _Probed(run_id, directory, run, facts, start, findings)


def _translate(composed: Composed, probed: _Probed, backend: Backend, coordinates: Sequence[Override]) -> Job:
    run, directory, start = probed.run, probed.directory, probed.start
    return Job(
        id=probed.id,
        name=run.run.name or _default_name(run, coordinates),
        directory=directory,
        run=run,
        facts=probed.facts,
        command=backend.translate(as_trained(run, start.parent, directory), probed.facts, directory),
        overrides=[override.text for override in composed.overrides],
        companion=wandb.companion(run, directory),
        composition=composed.composition,
        parent=start.parent,
        source=start.source,
        limits=Limits(tuple(run.run.stop_if)),
    )


def _check(
    composed: Composed, probed: _Probed, job: Job, backend: Backend, context: _Context
) -> tuple[Estimate | None, Sequence[Finding]]:
    """Return the memory estimate and all the findings of one point, worst first."""
    run, facts, probe = as_trained(job.run, job.parent, job.directory), job.facts, context.probe
    backend_findings = list(backend.check(run, facts))
    memory, memory_findings = context.memory.assess(run, backend, facts)
    needs = [*launch.needs(run, probed.start.needs(backend.needs(run))), *wandb.needs(run)]
    findings = [
        *composed.findings,
        *probed.findings,
        *config.without_covered(config.check(run, backend, facts), backend_findings),
        *config.check_left_behind(composed, allow_left_behind=context.request.allow_left_behind),
        *config.check_unused_weights(composed, job.command),
        *backend_findings,
        *memory_findings,
        *config.check_shape(run, probe.shape(run)),
        *env.check(job.run, backend, probe),
        *sets.check(composed, job, backend),
        *prompts.check(composed, run, backend, facts, probe),
        *env.check_prompt_lengths(run, facts),
        *launch.check(run, job.command),
        *wandb.check(run, backend),
        *probe.unmet(needs),
        *config.check_evaluation(job.run, backend),
        *limits.check_rules(job),
        *limits.check_saves(job, has_budget=bool(context.sweep.economy.gpu_hours)),
    ]
    if run.env.agents:
        findings = [*episodes.with_episode_fixes(findings, job.run), *episodes.check(job.run, backend, facts, probe)]
    if probe.is_offline:
        findings = [without_downloads(finding, run) for finding in findings]
    return memory, by_severity(findings)


def _coordinates(composed: Composed, axes: Sequence[str]) -> list[Override]:
    """Return a point's value on each axis of the sweep. Where it gives none, it has the presets' value."""
    given = {override.key: override for override in composed.overrides if override.value is not REMOVED}
    settings = composed.settings
    return [given.get(key) or Override(key, settings.get(f"{key}.name") or settings.get(key)) for key in axes]


def _default_name(run: Run, coordinates: Sequence[Override]) -> str:
    axes = [axis for axis in coordinates if axis.key not in ("model", "env")]
    labels = [f"{axis.key.rpartition('.')[2]}={format_value(axis.value)}" for axis in axes]
    return "-".join([run.model.name, run.env.name, *branching.labels(run, [axis.key for axis in axes]), *labels])


def _open_context(request: Request, *, use_network: bool) -> _Context:
    catalog = open_catalog(request.config_dirs)
    sweep = expand(request.overrides, catalog, multirun=request.multirun)
    replay = None
    if request.from_run is not None:
        from rlrun.store.replay import read_original  # Its pydantic models are slow to define.

        replay = read_original(request.from_run, catalog, lambda: run_root(None, request.config_dirs))
    composer = Composer(catalog, apply_variables=request.from_env, replay=replay)
    probe = Probe(use_network=use_network, is_offline=composer.site.content.offline)
    return _Context(request, sweep, replay, composer, probe, MemoryAdvisor())


def _plan_points(context: _Context) -> tuple[list[PlannedRun], list[Finding]]:
    """Return the points that could be planned, and the findings of the command line and of the other points."""
    points, findings = [], [*context.sweep.findings, *context.composer.findings]
    for overrides in context.sweep.points():
        try:
            points.append(plan_point(context.composer.compose(overrides), context))
        except RlrunError as problem:
            findings += problem.findings
    return points, findings


def _replan_for(
    rounds: Halving, points: Sequence[PlannedRun], findings: Sequence[Finding], context: _Context
) -> tuple[list[PlannedRun], list[Finding]]:
    """Plan again the points that would not be evaluated and saved as each round ends. Their ids stay."""
    replanned, changes = [], list[Override]()
    for point in points:
        if added := halving.intervals_for(point.job.run, rounds):
            kept = [one for one in point.composed.overrides if one.key not in {override.key for override in added}]
            try:
                point = plan_point(context.composer.compose([*kept, *added]), context)
            except RlrunError as problem:
                point = point.with_findings(problem.findings)
            changes += added
        replanned.append(point)
    return replanned, [*findings, *halving.note_intervals(changes, rounds), *halving.check(replanned)]


def _distinct(points: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Keep one run for each folder: a refused one, so that its errors are seen, or else the longest."""

    def priority(run: PlannedRun) -> tuple[bool, int]:
        return run.has_errors, run.job.facts.steps

    by_folder: dict[Path, PlannedRun] = {}
    for run in points:
        earlier = by_folder.get(run.job.directory)
        by_folder[run.job.directory] = max(earlier, run, key=priority) if earlier else run
    return list(by_folder.values())


def _tag_sweep(runs: list[PlannedRun], context: _Context) -> list[PlannedRun]:
    sweep, tag = context.sweep, None
    if sweep.name or sweep.axes or sweep.economy.gpu_hours:
        tag = SweepTag.of(sweep.name or "sweep", (run.job.id for run in runs), sweep.varied)
    # More seeds of a run belong to its sweeps, so that their reports count them.
    typed = {key for table in sweep.tables for row in table for key in row if not is_site_key(key)}
    joined = sweeps_of(context.replay.folder) if context.replay and typed == {SEED} else []
    return [replace(run, job=replace(run.job, sweep=tag, joins=joined)) for run in runs] if tag or joined else runs


def _with_limits(runs: list[PlannedRun], sweep: Sweep, rounds: Halving | None) -> list[PlannedRun]:
    """Give the runs their sweep's halving and budget, and the rates of earlier runs."""
    precedents, shared = Precedents(), None
    if runs and (tag := runs[0].job.sweep) and (rounds or sweep.economy.gpu_hours):
        file = runs[0].job.directory.parent / SHARED_FOLDER / f"{tag.id}.json"
        gpus = {str(run.job.directory): run.job.run.hardware.gpus for run in runs}
        shared = SweepLimits(str(file), gpus, sweep.economy.gpu_hours, rounds)
        runs = [replace(run, job=run.job.within(shared)) for run in runs]
    return [replace(run, rate=rate) if (rate := precedents.rate(run.job.run)) else run for run in runs]


def _check_existing_runs(runs: Sequence[PlannedRun], context: _Context, *, ask_schedulers: bool) -> list[PlannedRun]:
    """Give each run its resume state, and the findings about the run folders that exist already."""
    request, jobs = context.request, [run.job for run in runs]
    states = resume_states(jobs, fresh=request.fresh, ask_schedulers=ask_schedulers)
    existing = ExistingRuns(jobs, context.replay, fresh=request.fresh, allow_changed_code=request.allow_changed_code)
    return [
        replace(run, resume_state=state).with_findings(existing.check(run.job, run.composed, state))
        for run, state in zip(runs, states, strict=True)
    ]


def _check_sweep(points: Sequence[PlannedRun], runs: Sequence[PlannedRun], context: _Context) -> Iterator[Finding]:
    if len(runs) < len(points):
        message = (
            f"The sweep's {len(points):,} points are {count(len(runs), 'distinct run')}; each is trained once, "
            "to its greatest length."
        )
        yield note("same-run", message)
    yield from install.check_checkouts([point.job for point in points])
    yield from no_effect.check_axes(points)
    plan, budget = Plan(runs), context.sweep.economy.gpu_hours
    yield from limits.check_sweep(runs, plan.limits, fresh=context.request.fresh)
    yield from costs.check_gpu_hours(plan.costs(), context.composer.site, budget, yes=context.request.yes)


def _check_with_frameworks(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    from rlrun.plan import deep

    # The command of a run that is refused already may be one that nobody meant.
    found = deep.check([run.job for run in runs if not run.has_errors])
    return [run.with_findings(found.get(run.job.id, ())) for run in runs]


def _without_silenced(runs: Sequence[PlannedRun], findings: Sequence[Finding]) -> Plan:
    """Apply `run.silence`. A finding about the whole sweep is silenced only if each of its runs asks for that."""
    silenced = [set(run.job.run.run.silence) for run in runs]
    if not any(silenced):
        return Plan(runs, by_severity(findings))
    findings = [*findings, *_check_silenced_codes(set.union(*silenced), Plan(runs, findings).all_findings())]
    runs = [replace(run, findings=_shown(run.findings, codes)) for run, codes in zip(runs, silenced, strict=True)]
    return Plan(runs, by_severity(_shown(findings, set.intersection(*silenced))))


def _shown(findings: Sequence[Finding], silenced: Collection[str]) -> Sequence[Finding]:
    """Drop the silenced warnings and notes. What would stop a launch is always shown."""
    return tuple(found for found in findings if found.level in ("error", "needs") or found.code not in silenced)


def _check_silenced_codes(silenced: set[str], findings: Sequence[Finding]) -> Iterator[Finding]:
    """Warn of misspelt codes. A plug-in backend has codes of its own, so any code that was found counts as known."""
    unmatched = silenced - {finding.code for finding in findings}
    if not unmatched:
        return
    from rlrun import codes  # Most plans have no use for these files.

    for code in sorted(unmatched - codes.known()):
        hint = did_you_mean(code, codes.known()) or " A finding's code follows its level."
        yield warning("unknown-code", f"run.silence has {code}, which is no finding's code.{hint}", "run.silence")
