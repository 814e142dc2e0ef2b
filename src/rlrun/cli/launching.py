"""Launching a plan from the command line."""

from __future__ import annotations

import sys

from rlrun import launch
from rlrun.cli import output, progress_view
from rlrun.cli.plan_view import print_plan
from rlrun.plan.planner import Plan


def launch_plan(plan: Plan, *, fresh: bool, wait: bool, as_json: bool) -> int:
    stream = sys.stderr if as_json else sys.stdout
    print_plan(plan, stream, with_command=False)
    print(file=stream, flush=True)
    jobs = [run.job for run in plan.runs]
    with progress_view.watching(len(jobs), stream) as watcher:
        results = launch.launch(jobs, watcher, fresh=fresh, wait=wait)
    progress_view.print_summary(plan.runs, results, stream, fresh=fresh)
    if as_json:
        document = plan.to_json()
        for entry, result in zip(document["runs"], results, strict=True):
            entry |= progress_view.result_json(result)
        output.print_json(document)
    states = {result.state for result in results}
    if states & {"cancelled", "pending"}:
        return output.INTERRUPTED
    return output.FAILED if "failed" in states else 0
