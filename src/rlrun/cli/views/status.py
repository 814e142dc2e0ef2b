"""The state of runs, as a table or as JSON."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlrun import launch
from rlrun.cli import output
from rlrun.findings import Finding, RlrunError, count
from rlrun.runtime.reward_failures import read_failures
from rlrun.runtime.state import State, read_submission
from rlrun.store.folder import RunFolder
from rlrun.store.layout import is_set_aside, shown_id
from rlrun.store.sweeps import sweeps_of


def print_status(folders: Sequence[RunFolder], *, as_json: bool) -> None:
    runs, findings = [], list[Finding]()
    for folder, state in zip(folders, launch.states(folders), strict=True):
        try:
            runs.append(_entry(folder, state))
        except RlrunError as problem:
            findings += problem.findings
    if as_json:
        output.print_runs_json(runs, findings)
        return
    optional = ["job"] if any("job" in run for run in runs) else []
    rows = [["id", "state", "step", *optional, "name", ""]]
    for run in runs:
        step = output.fraction(run["step"], run["steps"])
        rows.append(
            [run["id"], run["state"], step, *(run.get(key, "") for key in optional), run["name"], _remarks(run)]
        )
    if runs:
        output.print_table(rows, sys.stdout)
    if len(runs) > 1:
        _print_tallies(runs)
    output.print_findings(findings, sys.stderr)


def _remarks(run: dict[str, Any]) -> str:
    failures = sum(run.get("reward_failures", {}).values())
    remarks = [
        run.get("reason"),
        run.get("cause") and f"likely cause: {run['cause']}",
        f"the reward failed on {count(failures, 'sample')}" if failures else None,
    ]
    return "; ".join(filter(None, remarks))


def _entry(folder: RunFolder, state: State) -> dict[str, Any]:
    record, submission = folder.read(), read_submission(folder.path)
    state, steps = folder.result(state, record)
    step = folder.step(record.marker)
    if_known = {
        "job": submission and submission.job_id,
        "reason": state.reason,
        "cause": state.state == "failed" and folder.likely_cause(),
        "reward_failures": read_failures(folder.path).counts,
        "sweeps": [sweep.id for sweep in sweeps_of(folder.path)],
    }
    return {
        "id": shown_id(folder.path, record.id),
        "name": record.name,
        "dir": str(folder.path),
        "state": state.state,
        "step": min(step, steps or step),
        "steps": steps,
        **{name: value for name, value in if_known.items() if value},
    }


def _print_tallies(runs: Sequence[dict[str, Any]]) -> None:
    by_sweep: dict[str, Counter[str]] = {}
    for run in runs:
        if not is_set_aside(Path(run["dir"])):
            for sweep in run.get("sweeps", ()):
                by_sweep.setdefault(sweep, Counter())[run["state"]] += 1
    print()
    for label, states in (by_sweep | {count(len(runs), "run"): Counter(run["state"] for run in runs)}).items():
        print(output.printable(f"{label}: {', '.join(f'{number:,} {state}' for state, number in states.items())}."))
