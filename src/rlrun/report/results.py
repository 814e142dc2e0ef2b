"""The selected runs, what varies between them, and their plain rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlrun import launch
from rlrun.config.overrides import format_value
from rlrun.findings import Finding, RlrunError, warning
from rlrun.report.run import LoadedRun, load_run
from rlrun.store.select import select_runs

Row = dict[str, Any]

GROUPS = ("backend", "model", "algorithm", "env", "hardware")
SEED = "run.seed"
_USUAL_METRICS = ("eval_reward", "reward", "kl", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm")


@dataclass(frozen=True)
class Varied:
    """What varies between runs. It is found in their configs, so they need not come from one sweep."""

    columns: Mapping[str, Sequence[Any]]
    """For each group or key that tells the runs apart, every run's value. The seed is not among them."""
    followers: Sequence[str]
    """Keys that vary only along with those, as a model's size does with its name."""


@dataclass(frozen=True)
class Results:
    """The loaded runs of a report."""

    runs: Sequence[LoadedRun]
    varied: Varied
    findings: Sequence[Finding]
    """A warning for each folder that could not be read."""

    @property
    def metrics(self) -> list[str]:
        """List the metrics that any run has logged, in an order that does not depend on the runs."""
        logged = {metric for run in self.runs for metric in run.curves}
        return [metric for metric in _USUAL_METRICS if metric in logged] + sorted(logged.difference(_USUAL_METRICS))

    def values_of(self, index: int) -> Row:
        """Return the varied values of the run at this index."""
        return {key: column[index] for key, column in self.varied.columns.items()}

    def run_rows(self) -> list[Row]:
        """Return a row a run: `id`, `name`, `dir`, `state`, `step`, `steps`, `seed`, varied keys and last metrics."""
        rows, metrics = [], self.metrics
        for index, run in enumerate(self.runs):
            row: Row = {"id": run.id, "name": run.name, "dir": str(run.path), "state": run.state.state}
            row |= {"step": run.step, "steps": run.facts.steps, "seed": run.seed, **self.values_of(index)}
            last = {metric: curve[max(curve)] for metric, curve in run.curves.items()}
            rows.append(row | {metric: last.get(metric) for metric in metrics if metric not in row})
        return rows

    def step_rows(self) -> list[Row]:
        """Return a row a step: `id`, `name`, `seed`, varied keys, `step`, and each metric, or None if not logged."""
        rows, metrics = list[Row](), self.metrics
        for index, run in enumerate(self.runs):
            labels = {"id": run.id, "name": run.name, "seed": run.seed, **self.values_of(index)}
            curves = {metric: run.curves.get(metric, {}) for metric in metrics if metric not in labels}
            rows += [
                labels | {"step": step} | {metric: curve.get(step) for metric, curve in curves.items()}
                for step in sorted({step for curve in curves.values() for step in curve})
            ]
        return rows


def load(references: Sequence[str], root: Callable[[], Path]) -> Results:
    """Load runs by folder, name, start of id, or sweep. With no references, load every run under the root."""
    runs, findings = [], list[Finding]()
    folders = select_runs(references, root)
    for folder, state in zip(folders, launch.states(folders), strict=True):
        try:
            runs.append(load_run(folder, state))
        except RlrunError as problem:
            findings += [replace(finding, level="warning") for finding in problem.findings]
        except OSError as problem:
            message = f"{problem.filename or folder.path} cannot be read: {problem.strerror}. Its run is left out."
            findings.append(warning("damaged-run-folder", message))
    return Results(runs, find_varied(runs), findings)


def find_varied(runs: Sequence[LoadedRun]) -> Varied:
    swept = dict.fromkeys(axis for run in runs for sweep in run.sweeps for axis in sweep.axes)
    leaders = _varying([*swept, *GROUPS], runs)
    id_values = dict.fromkeys(key for run in runs for key in run.id_values)
    named = {*leaders, *(f"{group}.name" for group in GROUPS)}
    others = _varying((key for key in id_values if key not in named), runs)
    points = [tuple(hashable(column[index]) for column in leaders.values()) for index in range(len(runs))]
    followers = [key for key, column in others.items() if determines(points, map(hashable, column))]
    return Varied(leaders | {key: column for key, column in others.items() if key not in followers}, followers)


def determines(causes: Sequence[Hashable], values: Iterable[Hashable]) -> bool:
    return len(set(zip(causes, values, strict=True))) == len(set(causes))


def hashable(value: Any) -> Hashable:
    return format_value(value) if isinstance(value, list | dict) else value


def _varying(names: Iterable[str], runs: Sequence[LoadedRun]) -> dict[str, list[Any]]:
    seeds = [str(run.seed) for run in runs]
    columns = {name: [run.value(f"{name}.name" if name in GROUPS else name) for run in runs] for name in names}

    def is_seed(name: str) -> bool:
        """Tell whether the key is the seed, or a native key or variable that passes it on."""
        return name == SEED or (name.startswith(("native.", "env.variables.")) and [*map(str, columns[name])] == seeds)

    return {name: column for name, column in columns.items() if len({*map(hashable, column)}) > 1 and not is_seed(name)}
