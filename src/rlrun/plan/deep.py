"""`--deep`: each command goes before its framework's own parser, in one process for each install."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlrun import backends
from rlrun.findings import Finding, error, note, warning
from rlrun.plan import framework
from rlrun.plan.probe import install_of
from rlrun.store.job import Job


def check(jobs: Sequence[Job]) -> dict[str, list[Finding]]:
    """By run id."""
    by_install = defaultdict(list)
    for job in jobs:
        by_install[install_of(job.run), job.command.variables.get("PYTHONPATH")].append(job)
    found = {}
    for alike in by_install.values():
        for job, verdict in zip(alike, _verdicts(alike), strict=True):
            found[job.id] = list(_findings(job, verdict))
    return found


def _verdicts(jobs: Sequence[Job]) -> list[Mapping[str, Any] | None]:
    if (inspector := backends.get(jobs[0].run.backend.name).inspector) is None:
        return [None] * len(jobs)
    try:
        return list(framework.ask(jobs[0], inspector, {"cases": [_case(job) for job in jobs]})["verdicts"])
    except framework.NoAnswerError as problem:
        return [{"unchecked": str(problem)}] * len(jobs)


def _case(job: Job) -> dict[str, Any]:
    run, command = job.run, job.command
    return {
        "entrypoint": command.entrypoint,
        "args": command.args,
        "variables": dict(command.variables),
        "directory": command.directory,
        "checkout": run.backend.checkout,
        "version": run.backend.version,
        "nodes": run.hardware.nodes,
        "gpus_per_node": run.hardware.gpus_per_node,
    }


def _findings(job: Job, verdict: Mapping[str, Any] | None) -> Iterator[Finding]:
    title = backends.get(job.run.backend.name).title
    if verdict is None:
        yield note("deep-not-run", f"--deep has no parser to ask for {title}; the usual checks are all that there is.")
    elif "unchecked" in verdict:
        reason = framework.in_one_line(verdict["unchecked"], job)
        message = f"{title} could not be asked: {reason}. `rlrun doctor` checks the install."
        yield warning("deep-not-run", message, "backend.python")
    elif "refused" in verdict:
        reason = framework.in_one_line(verdict["refused"], job)
        message = f"Your {title} refuses this run: {reason}. `rlrun explain` shows which key each argument comes from."
        yield error("refused-by-framework", message)
    else:
        for remark in verdict["remarks"]:
            yield warning("ignored-by-framework", f"{framework.in_one_line(remark, job)}.")
        yield note("deep-passed", f"Your {title}'s own parser accepts the command.")
