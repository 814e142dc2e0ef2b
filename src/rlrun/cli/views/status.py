"""The state of runs, as a table or as JSON."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from rlrun import health
from rlrun.cli import output
from rlrun.findings import Finding, RlrunError, count
from rlrun.runtime.metrics import Row, for_json, mean
from rlrun.runtime.reward_failures import read_failures
from rlrun.runtime.state import State, read_submission
from rlrun.store.folder import RunFolder
from rlrun.store.layout import is_set_aside, shown_id
from rlrun.store.spending import Spending
from rlrun.store.sweeps import sweeps_of

STEPS_TIMED = 20
UNHEALTHY_SHOWN = 5


def print_status(
    folders: Sequence[RunFolder],
    states: Sequence[State],
    stream: TextIO,
    *,
    as_json: bool,
    problems: TextIO | None = None,
) -> None:
    """Print the runs to `stream`, and the folders that cannot be read to `problems` or else standard error."""
    runs, findings = [], list[Finding]()
    for folder, state in zip(folders, states, strict=True):
        try:
            runs.append(_entry(folder, state))
        except RlrunError as problem:
            findings += problem.findings
    if as_json:
        output.print_runs_json([_as_json(run) for run in runs], findings)
        return
    cells = [_cells(run) for run in runs]
    if runs:
        columns = [name for name in cells[0] if any(row[name] for row in cells)]
        output.print_table([columns, *([row[name] for name in columns] for row in cells)], stream)
    if len(runs) > 1:
        _print_tallies(runs, stream)
    print_health({run["id"]: run["findings"] for run in runs}, stream)
    output.print_findings(findings, problems or sys.stderr)


def print_health(by_run: Mapping[str, Sequence[Finding]], stream: TextIO) -> None:
    unhealthy = [(run_id, remarks) for run_id, remarks in by_run.items() if remarks]
    if unhealthy:
        print(file=stream)
    for run_id, remarks in unhealthy[:UNHEALTHY_SHOWN]:
        prefix = f"{run_id}: " if len(by_run) > 1 else ""
        output.print_findings((replace(one, message=output.printable(prefix + one.message)) for one in remarks), stream)
    if hidden := len(unhealthy[UNHEALTHY_SHOWN:]):
        print(f"`rlrun status RUN` has the remarks on {count(hidden, 'more run')}.", file=stream)


def _as_json(run: dict[str, Any]) -> dict[str, Any]:
    return run | {"metrics": for_json(run["metrics"]), "findings": [finding.to_json() for finding in run["findings"]]}


def _cells(run: dict[str, Any]) -> dict[str, str]:
    def shown(value: Any, form: Callable[[float], str]) -> str:
        return form(value) if isinstance(value, int | float) else ""

    return {
        "id": run["id"],
        "state": run["state"],
        "step": output.fraction(run["step"], run["steps"]),
        "reward": shown(run["metrics"].get("reward"), "{:.2f}".format),
        "held-out": shown(run["metrics"].get("eval_reward"), "{:.2f}".format),
        "a step": shown(run["step_seconds"], lambda time: f"{time:.2g} s" if time < 60 else output.duration(time)),
        "left": shown(run["seconds_left"], output.duration),
        "GPU-hours": shown(run["gpu_hours"] or None, "{:,.2f}".format),
        "job": run.get("job", ""),
        "name": run["name"],
        "": _remarks(run),
    }


def _remarks(run: dict[str, Any]) -> str:
    failures = sum(run.get("reward_failures", {}).values())
    remarks = [
        run.get("reason"),
        run.get("cause") and f"likely cause: {run['cause']}",
        f"the reward failed on {count(failures, 'sample')}" if failures else None,
        ", ".join(finding.code for finding in run["findings"]),
    ]
    return "; ".join(filter(None, remarks))


def _entry(folder: RunFolder, state: State) -> dict[str, Any]:
    record, submission = folder.read(), read_submission(folder.path)
    state, steps = folder.result(state, record)
    rows = folder.rows()
    step = int(rows[-1]["step"]) if rows else record.marker.saved_step(folder.path)
    step_seconds = _step_seconds(rows, state)
    is_counting_down = state.is_live and steps and step_seconds is not None
    if_known = {
        "job": submission and submission.job_id,
        "reason": state.reason,
        "stopped_by": state.stopped_by,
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
        "metrics": {name: value for row in rows for name, value in row.items()},
        "step_seconds": step_seconds,
        "seconds_left": max(steps - step, 0) * (step_seconds or 0) if is_counting_down else None,
        **Spending.of(folder.path, record.run, rows, state)._asdict(),
        "findings": health.remarks(record.run, rows, folder.path, folder.path.name),
        **{name: value for name, value in if_known.items() if value},
    }


def _step_seconds(rows: Sequence[Row], state: State) -> float | None:
    """Average the latest steps. An attempt's first may include its start-up, so it counts only for want of others."""
    timed = {row["step"]: row["seconds"] for row in rows[-STEPS_TIMED:] if isinstance(row.get("seconds"), float)}
    later = [seconds for step, seconds in timed.items() if step not in (1, state.from_step + 1)]
    seconds = mean(later or timed.values()) if timed else math.nan
    return seconds if math.isfinite(seconds) else None


def _print_tallies(runs: Sequence[dict[str, Any]], stream: TextIO) -> None:
    by_sweep: dict[str, Counter[str]] = {}
    for run in runs:
        if not is_set_aside(Path(run["dir"])):
            for sweep in run.get("sweeps", ()):
                by_sweep.setdefault(sweep, Counter())[run["state"]] += 1
    print(file=stream)
    for label, states in (by_sweep | {count(len(runs), "run"): Counter(run["state"] for run in runs)}).items():
        tally = ", ".join(f"{number:,} {state}" for state, number in states.items())
        print(output.printable(f"{label}: {tally}."), file=stream)
    if spent := sum(run["gpu_hours"] or 0 for run in runs):
        print(f"They have spent {spent:,.2f} GPU-hours.", file=stream)
