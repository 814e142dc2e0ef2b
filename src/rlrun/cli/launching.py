"""Launching jobs from the command line, and printing their summary."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TextIO

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.views import progress, summary
from rlrun.cli.views.plan import print_plan, varied_cells, varied_headings
from rlrun.launch import Progress
from rlrun.plan.planner import Plan, Request
from rlrun.store.job import Job


def launch_plan(plan: Plan, request: Request, *, wait: bool, as_json: bool) -> int:
    stream = sys.stderr if as_json else sys.stdout
    print_plan(plan, stream, with_command=False)
    print(file=stream, flush=True)
    labels = [varied_headings(plan.runs), *map(varied_cells, plan.runs)]
    jobs = [run.job for run in plan.runs]
    results, status = launch_jobs(
        jobs, labels, stream, fresh=request.fresh, wait=wait, allow_changed_code=request.allow_changed_code
    )
    if as_json:
        document = plan.to_json()
        for entry, result in zip(document["runs"], results, strict=True):
            entry |= summary.result_json(result)
        output.print_json(document)
    return status


def launch_jobs(
    jobs: Sequence[Job],
    labels: Sequence[Sequence[str]],
    stream: TextIO,
    *,
    fresh: bool,
    wait: bool,
    allow_changed_code: bool,
) -> tuple[list[Progress], int]:
    """Launch jobs, and return their results and the exit status. `labels` has headings, then each job's cells."""
    launch.download(jobs, fresh=fresh)
    with progress.watching(len(jobs), stream) as watcher:
        results = launch.launch(jobs, watcher, fresh=fresh, wait=wait, allow_changed_code=allow_changed_code)
    summary.print_summary(results, labels, stream, fresh=fresh)
    if launch.was_interrupted(results, wait=wait):
        return results, output.INTERRUPTED
    return results, output.FAILED if any(result.state == "failed" for result in results) else 0
