"""Start failed, cancelled or interrupted runs again, as they were frozen and on the same launcher."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from rlrun import launch
from rlrun.cli import output, summary_view
from rlrun.cli.arguments import Parser
from rlrun.cli.launching import launch_jobs
from rlrun.cli.selection import named_runs
from rlrun.findings import RlrunError
from rlrun.plan.probe import Probe
from rlrun.store.thaw import thaw


def run(arguments: Sequence[str]) -> int:
    parser = Parser("rlrun resume", __doc__)
    parser.add_runs(required=True)
    parser.add_argument("--wait", action="store_true", help="follow the runs to their end, as local runs always are")
    parser.add_json()
    options = parser.parse(arguments)
    jobs = [thaw(folder) for folder in named_runs(options)]
    if unmet := Probe(use_network=False).unmet({need: None for job in jobs for need in launch.needs(job.run, ())}):
        raise RlrunError(*unmet)
    labels = [["name"], *([job.name] for job in jobs)]
    results, status = launch_jobs(
        jobs, labels, sys.stderr if options.json else sys.stdout, fresh=False, wait=options.wait
    )
    if options.json:
        runs = [
            {"id": result.job.id, "name": result.job.name, "dir": str(result.job.directory)}
            | summary_view.result_json(result)
            for result in results
        ]
        output.print_json({"runs": runs, "findings": []})
    return status
