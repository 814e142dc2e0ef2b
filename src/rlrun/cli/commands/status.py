"""Show the runs under the run root."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from rlrun.cli import output
from rlrun.cli.arguments import Parser
from rlrun.findings import Finding, RlrunError
from rlrun.plan.planner import run_root
from rlrun.store.folder import RunFolder, find_runs


def run(arguments: Sequence[str]) -> int:
    parser = Parser("rlrun status", __doc__)
    parser.add_root()
    parser.add_json()
    parser.add_config_dir()
    options = parser.parse(arguments)
    root = run_root(options.root, options.config_dir)
    runs, findings = [], list[Finding]()
    for folder in find_runs(root):
        try:
            runs.append(_entry(folder))
        except RlrunError as problem:
            findings += problem.findings
    if options.json:
        output.print_json({"runs": runs, "findings": [finding.to_json() for finding in findings]})
        return 0
    rows = [[run["id"], run["state"], output.fraction(run["step"], run["steps"]), run["name"]] for run in runs]
    output.print_table([["id", "state", "step", "name"], *rows] if rows else [[f"No runs in {root}."]], sys.stdout)
    output.print_findings(findings, sys.stderr)
    return 0


def _entry(folder: RunFolder) -> dict[str, Any]:
    record = folder.read()
    return {
        # A folder that --fresh set aside must not pass for the run that replaced it.
        "id": folder.path.name if folder.path.name.startswith(f"{record.id}.") else record.id,
        "name": record.name,
        "dir": str(folder.path),
        "state": folder.state().state,
        "step": folder.step(record.marker),
        "steps": record.steps,
    }
