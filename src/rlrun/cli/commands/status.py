"""Show the runs under the run root."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlrun.cli import output
from rlrun.cli.arguments import Parser
from rlrun.config.compose import Composer
from rlrun.findings import Finding, RlrunError
from rlrun.plan.planner import open_catalog
from rlrun.store.folder import RunFolder, find_runs


def run(arguments: Sequence[str]) -> int:
    parser = Parser("rlrun status", __doc__)
    parser.add_argument("--root", metavar="DIR", help="where the runs are; by default, the run.root of a bare `train`")
    parser.add_argument("--json", action="store_true", help="put one JSON value on standard output")
    parser.add_config_dir()
    options = parser.parse(arguments)
    root = options.root or Composer(open_catalog(options.config_dir)).compose([]).run.run.root
    runs, findings = [], list[Finding]()
    for folder in find_runs(Path(root).expanduser().absolute()):
        try:
            runs.append(_entry(folder))
        except RlrunError as problem:
            findings += problem.findings
    if options.json:
        output.print_json({"runs": runs, "findings": [finding.to_json() for finding in findings]})
        return 0
    rows = [[Path(run["dir"]).name, run["state"], f"{run['step']}/{run['steps']}", run["name"]] for run in runs]
    output.print_table([["id", "state", "step", "name"], *rows] if rows else [[f"No runs in {root}."]], sys.stdout)
    output.print_findings(findings, sys.stderr)
    return 0


def _entry(folder: RunFolder) -> dict[str, Any]:
    record = folder.read()
    return {
        "id": record.id,
        "name": record.name,
        "dir": str(folder.path),
        "state": folder.state().state,
        "step": folder.step(record.marker),
        "steps": record.steps,
    }
