"""Start failed, cancelled, interrupted or stopped runs again, as they were frozen and on the same launcher.

A stopped run is trained to its end, without the limit that stopped it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.arguments import Options, Parser
from rlrun.cli.launching import launch_jobs
from rlrun.cli.views import progress
from rlrun.findings import RlrunError
from rlrun.plan.checks import resume
from rlrun.plan.probe import Probe
from rlrun.plan.types import resume_states
from rlrun.store import base_model
from rlrun.store.code import Checkouts
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import load_jobs
from rlrun.store.job import Job


def parser() -> Parser:
    parser = Parser("rlrun resume", __doc__)
    parser.add_runs(required=True)
    parser.add_wait()
    parser.add_allow_changed_code()
    parser.add_json()
    return parser


def run(options: Options) -> int:
    jobs = _without_stops(load_jobs(options.run_folders()))
    allowed, checkouts = options.allow_changed_code, Checkouts()
    findings = Probe(use_network=False).unmet({need: None for job in jobs for need in launch.needs(job.run, ())})
    for job, resume_state in zip(jobs, resume_states(jobs, fresh=False, ask_schedulers=True), strict=True):
        findings += checkouts.check(job, will_train=resume_state.action != "skip", allowed=allowed)
        if resume_state.action != "skip":
            findings += resume.check_model(resume.StoredRun(job))
            findings += base_model.missing_revisions(job.run, job.pins)
    if refusals := [finding for finding in findings if finding.level in ("error", "needs")]:
        raise RlrunError(*refusals)
    output.print_findings(findings, options.stream)
    labels = [["name"], *([job.name] for job in jobs)]
    results, status = launch_jobs(jobs, labels, options, fresh=False)
    if options.json:
        runs = [
            {"id": result.job.id, "name": result.job.name, "dir": str(result.job.directory)}
            | progress.result_json(result)
            for result in results
        ]
        output.print_runs_json(runs, findings)
    return status


def _without_stops(jobs: Sequence[Job]) -> Sequence[Job]:
    """Lift the limits of the stopped runs, unless others are unfinished: resuming a sweep then means finishing it."""
    states = launch.states([RunFolder(job.directory) for job in jobs])
    if any(state.is_waiting or state.state not in ("done", "stopped") for state in states):
        return jobs
    return [replace(job, limits=job.limits.lifted(job.directory), sweep_limits=None) for job in jobs]
