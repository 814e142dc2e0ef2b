"""Compose, probe, translate and check every point of a request."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlrun import backends, launch
from rlrun.config.catalog import Catalog
from rlrun.config.compose import Composed, Composer
from rlrun.config.overrides import Override, parse_overrides, spell
from rlrun.config.resolve import with_run_dir
from rlrun.findings import Finding, Level, RlrunError, by_severity, count, note
from rlrun.plan import moving, rules, tracking
from rlrun.plan.identity import run_id
from rlrun.plan.probe import Probe
from rlrun.store.job import Job
from rlrun.store.sweeps import SweepTag


@dataclass(frozen=True)
class Request:
    overrides: Sequence[str] = ()
    multirun: bool = False
    config_dirs: Sequence[str] = ()
    from_env: bool = False
    allow_left_behind: bool = False


@dataclass(frozen=True)
class PlannedRun:
    job: Job
    composed: Composed
    varied: Sequence[Override]
    """This point's value on each axis of the sweep."""
    findings: Sequence[Finding]

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {**self.job.to_json(), "dir": str(self.job.directory), "findings": findings}


@dataclass(frozen=True)
class Plan:
    runs: Sequence[PlannedRun] = ()
    findings: Sequence[Finding] = ()
    """Those of the whole sweep or command line."""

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


def _compose_all(request: Request) -> Iterator[Composed | Finding]:
    """Each point that composes, and what there is to say of the request or of a point that does not."""
    try:
        catalog = open_catalog(request.config_dirs)
        sweep = parse_overrides(request.overrides, catalog, multirun=request.multirun)
        composer = Composer(catalog, apply_variables=request.from_env)
    except RlrunError as problem:
        yield from problem.findings
        return
    yield from (*sweep.findings, *composer.findings)
    for point in sweep.points():
        try:
            yield composer.compose(point)
        except RlrunError as problem:
            yield from problem.findings


def make_plan(request: Request, *, use_network: bool = False) -> Plan:
    """Bad input gives a plan with errors, not an exception. The network is used to look models up."""
    probe = Probe(use_network=use_network)
    runs: list[PlannedRun] = []
    findings: list[Finding] = []
    for composed in _compose_all(request):
        if isinstance(composed, Finding):
            findings.append(composed)
            continue
        try:
            runs.append(_plan_run(composed, probe, request))
        except RlrunError as problem:
            findings += problem.findings
    distinct = _distinct(runs)
    if len(distinct) < len(runs):
        message = (
            f"The sweep's {len(runs)} points are {count(len(distinct), 'distinct run')}; each is trained once, "
            "to its greatest length."
        )
        findings.append(note("same-run", message))
    if distinct and distinct[0].varied:
        sweep = SweepTag.of("sweep", (run.job.id for run in distinct), (axis.key for axis in distinct[0].varied))
        distinct = [replace(run, job=replace(run.job, sweep=sweep)) for run in distinct]
    return Plan(distinct, by_severity(findings))


def plan_one(request: Request) -> PlannedRun:
    """The request's one run, even if it would be refused."""
    plan = make_plan(request)
    if not plan.runs:
        raise RlrunError(*plan.findings)
    return plan.runs[0]


def run_root(given: str | None, config_dirs: Sequence[str]) -> Path:
    """The folder that was named, or else the one that a bare `train` writes to."""
    root = given or Composer(open_catalog(config_dirs)).compose([]).run.run.root
    return Path(os.path.abspath(os.path.expanduser(root)))


def _plan_run(composed: Composed, probe: Probe, request: Request) -> PlannedRun:
    run = composed.run
    backend = backends.get(run.backend.name)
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
    run = with_run_dir(probe.described(run), str(directory))
    command = backend.translate(run, facts, directory)
    specific = list(backend.check(run, facts))
    # Where a backend has its own word on a matter, that is the truer one.
    covered = {(finding.code, finding.keys[:1]) for finding in specific}
    general = [
        finding
        for finding in rules.check(run, backend, facts)
        if (finding.code, finding.keys[:1]) not in covered or finding.level == "error"
    ]
    findings = by_severity(
        [
            *composed.findings,
            *general,
            *moving.check(composed, allow_left_behind=request.allow_left_behind),
            *rules.unused_weights(composed, command),
            *specific,
            *probe.shape_mismatch(run),
            *launch.check(run, command, facts),
            *probe.unmet([*launch.needs(run, backend.needs(run)), *tracking.needs(run)]),
        ]
    )
    varied = [override for override in composed.overrides if override.is_swept]
    labels = [
        f"{axis.key.rpartition('.')[2]}={spell(axis.value)}" for axis in varied if axis.key not in ("model", "env")
    ]
    name = run.run.name or "-".join([run.model.name, run.env.name, *labels])
    overrides = [override.text for override in composed.overrides]
    job = Job(identity, name, directory, run, facts, command, overrides, companion=tracking.companion(run, directory))
    return PlannedRun(job, composed, varied, findings)


def _distinct(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """One run for each folder. A refused twin is the one that is kept, so that its errors are seen."""

    def priority(run: PlannedRun) -> tuple[bool, int]:
        return any(finding.level == "error" for finding in run.findings), run.job.facts.steps

    by_folder: dict[Path, PlannedRun] = {}
    for run in runs:
        by_folder[run.job.directory] = max(by_folder.get(run.job.directory, run), run, key=priority)
    return list(by_folder.values())
