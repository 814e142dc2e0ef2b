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
from rlrun.findings import RlrunError, error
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
    folders, named = options.selection()
    jobs = _without_stops(load_jobs(folders), [folder in named for folder in folders])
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


def _without_stops(jobs: Sequence[Job], are_named: Sequence[bool]) -> Sequence[Job]:
    """Lift the limits of stopped runs. To resume a whole sweep is to finish it, and never undoes its halving."""
    states = launch.states([RunFolder(job.directory) for job in jobs])
    are_over = [state.state in ("done", "stopped") and not state.is_waiting for state in states]
    is_finished, resumed = all(are_over), []
    for job, state, is_over, is_named in zip(jobs, states, are_over, are_named, strict=True):
        is_halved = job.sweep_limits is not None and job.sweep_limits.halving is not None
        if job.limits.sweep and not job.sweep_limits and not (is_over and (is_named or state.state == "done")):
            message = f"{job.limits.sweep}, which has the limits of {job.id}, is missing or damaged."
            raise RlrunError(error("damaged-run-folder", f"{message} Repeating its `train` command writes it again."))
        if is_over and (is_named or (is_finished and not is_halved)):
            job = replace(job, limits=job.limits.lifted(job.directory), sweep_limits=None)
        resumed.append(job)
    return resumed
