"""Probe, translate and check one point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlrun import backends, launch
from rlrun.backends.base import Backend, Facts
from rlrun.config.compose import Composed
from rlrun.config.layers import REMOVED
from rlrun.config.overrides import Override, spell
from rlrun.config.resolve import with_run_dir
from rlrun.config.schema import Run
from rlrun.config.sweep import Sweep
from rlrun.findings import Finding, by_severity
from rlrun.plan import branching, earlier_ids, moving, offline, own_env, prompt_lengths, rules, tracking
from rlrun.plan.memory import Advisor
from rlrun.plan.probe import Probe
from rlrun.plan.types import PlannedRun, Request
from rlrun.store.job import Job


def plan_point(composed: Composed, sweep: Sweep, probe: Probe, advisor: Advisor, request: Request) -> PlannedRun:
    backend = backends.get(composed.run.backend.name)
    origin = probe.origin(composed.run)
    composed = branching.with_origin(own_env.settle(composed, backend), origin)
    composed = _without_foreign_tokenizer(composed)
    run = composed.run
    newest = probe.facts(composed, backend)
    identity, facts = earlier_ids.identify(composed, backend, newest, fresh=request.fresh)
    directory = Path(run.run.root, identity)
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
            *earlier_ids.check(run.env.reward, newest, facts),
            *general,
            *moving.check(composed, allow_left_behind=request.allow_left_behind),
            *rules.unused_weights(composed, command),
            *specific,
            *shortages,
            *probe.shape_mismatch(run),
            *probe.envs.check(run, backend),
            *prompt_lengths.check(run, facts),
            *launch.check(run, command, facts),
            *tracking.check(run, backend),
            *probe.unmet([*launch.needs(run, start.needs(backend.needs(run))), *tracking.needs(run)]),
        ]
    )
    if probe.is_offline:
        findings = by_severity(offline.without_downloads(finding, run) for finding in findings)
    place = _place(composed, sweep.axes)
    name = _name(run, place, sweep.axes)
    overrides = [override.text for override in composed.overrides]
    job = Job(identity, name, directory, given, facts, command, overrides, parent=start.parent, source=start.source)
    job = replace(job, companion=tracking.companion(run, directory))
    findings = by_severity([*findings, *probe.length_findings(composed, backend, job, fresh=request.fresh)])
    varied = [axis for axis in place if axis.key in sweep.varied]
    return PlannedRun(replace(job, composition=composed.composition), composed, varied, findings, memory=memory)


def _without_foreign_tokenizer(composed: Composed) -> Composed:
    """The site may list a tokenizer for another backend than this run's."""
    run, key = composed.run, "model.tokenizer"
    if key not in composed.before_site or rules.has(run.backend.name, key, run.model.tokenizer, run.backend.version):
        return composed
    model = run.model.model_copy(update={"tokenizer": composed.before_site[key]})
    return replace(composed, run=run.model_copy(update={"model": model}))


def _rules(run: Run, backend: Backend, facts: Facts) -> tuple[list[Finding], list[Finding]]:
    """The general findings and the backend's. Where it has its own word on a matter, that is the truer one."""
    specific = list(backend.check(run, facts))
    covered = {(finding.code, finding.keys[:1]) for finding in specific}
    general = [
        finding
        for finding in rules.check(run, backend, facts)
        if (finding.code, finding.keys[:1]) not in covered or finding.level == "error"
    ]
    return general, specific


def _name(run: Run, place: Sequence[Override], axes: Sequence[str]) -> str:
    labels = [
        f"{axis.key.rpartition('.')[2]}={spell(axis.value)}" for axis in place if axis.key not in ("model", "env")
    ]
    return run.run.name or "-".join([run.model.name, run.env.name, *branching.labels(run, axes), *labels])


def _place(composed: Composed, axes: Sequence[str]) -> list[Override]:
    """A point's value on each axis. Where it gives none, it has the presets' value."""
    given = {override.key: override for override in composed.overrides if override.value is not REMOVED}
    settings = composed.settings
    return [given.get(key) or Override(key, settings.get(f"{key}.name") or settings.get(key)) for key in axes]
