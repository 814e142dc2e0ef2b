"""Launching jobs from the command line, and printing their summary."""

from __future__ import annotations

from collections.abc import Sequence

from rlrun import launch
from rlrun.cli import output
from rlrun.cli.arguments import Options
from rlrun.cli.views import progress
from rlrun.cli.views.plan import print_plan, varied_cells, varied_headings
from rlrun.launch import Progress
from rlrun.plan.planner import Plan
from rlrun.store.job import Job


def launch_plan(plan: Plan, options: Options) -> int:
    print_plan(plan, options.stream, with_command=False, with_all_notes=options.notes)
    print(file=options.stream, flush=True)
    labels = [varied_headings(plan.runs), *map(varied_cells, plan.runs)]
    results, status = launch_jobs([run.job for run in plan.runs], labels, options, fresh=options.fresh)
    if options.json:
        document = plan.to_json()
        for entry, result in zip(document["runs"], results, strict=True):
            outcome = progress.result_json(result)
            entry |= outcome | {"findings": entry["findings"] + outcome["findings"]}
        output.print_json(document)
    return status


def launch_jobs(
    jobs: Sequence[Job], labels: Sequence[Sequence[str]], options: Options, *, fresh: bool
) -> tuple[list[Progress], int]:
    """Launch jobs, and return their results and the exit status. `labels` has headings, then each job's cells."""
    stream, flags = options.stream, {name: getattr(options, name) for name in ("wait", "detach", "allow_changed_code")}
    launch.download(jobs, fresh=fresh)
    with progress.watching(len(jobs), stream) as watcher:
        results = launch.launch(jobs, watcher, fresh=fresh, **flags)
    progress.print_summary(results, labels, stream, fresh=fresh)
    if launch.was_interrupted(results):
        return results, output.INTERRUPTED
    return results, output.FAILED if any(result.state == "failed" for result in results) else 0
