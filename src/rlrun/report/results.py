"""The selected runs, each read once: their plain rows, what varies between them, and whether their scores compare."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rlrun import backends, health, launch
from rlrun.backends.base import Backend, Command, Facts
from rlrun.config import keys
from rlrun.config.overrides import format_value
from rlrun.config.resolve import RUN_DIR
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, warning
from rlrun.plan.identity import deciding_values, grader
from rlrun.probe.needs import Need
from rlrun.report.stats import UNBOUNDED, Bounds
from rlrun.runtime.duration import HOUR
from rlrun.runtime.limits import Limits
from rlrun.runtime.state import State
from rlrun.store.folder import HeldOut, Record, RunFolder
from rlrun.store.layout import shown_id
from rlrun.store.select import select_runs
from rlrun.store.spending import Spending
from rlrun.store.sweeps import SweepTag, sweeps_of

Row = dict[str, Any]
Curve = Mapping[int, float]
"""A metric by step, in order."""
Cost = Literal["samples", "gpu_hours"]
_UNBOUNDED_ABOVE = re.compile(
    r"entropy|response_tokens|grad_norm|lr|logprob_gap|seconds|samples|(eval_)?(turns|stderr)"
)
_MOST_STEPS = 1_000_000
_DIVERGED = 1e100
"""Larger values count as infinite, so that no sum of squares overflows."""

GROUPS = ("backend", "model", "algorithm", "env", "hardware")
SEED = "run.seed"
_USUAL_METRICS = (
    *("eval_reward", "reward", "kl", "entropy", "clip_fraction", "response_tokens", "loss", "grad_norm"),
    *("truncated", "flat_groups", "logprob_gap", "seconds"),
)


@dataclass(frozen=True, eq=False)
class LoadedRun:
    """A run's config, state and metrics."""

    id: str
    name: str
    path: Path
    state: State
    cause: str | None
    """The likely cause, if it failed."""
    step: int
    """The last step trained."""
    config: Run
    facts: Facts
    sweeps: list[SweepTag]
    id_values: Mapping[str, Any]
    """The values that go into its id: those that affect the result, other than defaults."""
    curves: Mapping[str, Curve]
    held_out: HeldOut | None = None
    remarks: Sequence[Finding] = ()
    """On its health."""
    spending: Spending = field(default_factory=Spending)
    dropped_at: int | None = None
    """The step at which a halving stopped it."""

    @property
    def was_cut_short(self) -> bool:
        return self.state.state in ("cancelled", "failed") or self.state.stopped_by in ("rule", "halving")

    @cached_property
    def costs(self) -> dict[Cost, list[float]]:
        """The cost of the steps up to each one. It leaves out lost steps, which are no fault of the setting's."""
        steps, gpus = range(1, min(self.step, _MOST_STEPS) + 1), self.config.hardware.gpus
        samples, seconds = self.curves.get("samples", {}), self.curves.get("seconds", {})
        drawn = [samples.get(step, self.config.algorithm.samples_per_step) for step in steps]
        usual = fmean(seconds.values()) * gpus / HOUR if seconds else (self.spending.gpu_hours or 0) / max(self.step, 1)
        hours = [seconds[step] * gpus / HOUR if step in seconds else usual for step in steps]
        return {"samples": list(accumulate(drawn, initial=0)), "gpu_hours": list(accumulate(hours, initial=0))}

    def cost_at(self, by: Cost, step: float) -> float:
        """Return the cost up to a step, which may fall between two. After the last step it stays."""
        costs, before = self.costs[by], int(step)
        if before >= len(costs) - 1:
            return costs[-1]
        return costs[before] + (costs[before + 1] - costs[before]) * (step - before)

    @property
    def seed(self) -> int:
        return self.config.run.seed

    def value(self, key: str) -> Any:
        if key in self.id_values or key not in keys.FIELDS:
            return self.id_values.get(key)
        has_section = self.config.model.architecture or not key.startswith("model.architecture.")
        return self.config.value(key) if has_section else None


class _AbsentBackend(Backend):
    """A stand-in for a plug-in backend that is not installed here, so that its runs can still be read."""

    def __init__(self, name: str) -> None:
        self.title = name

    def needs(self, run: Run) -> Iterable[Need]:
        return ()

    def check(self, run: Run, facts: Facts) -> Iterable[Finding]:
        return ()

    def translate(self, run: Run, facts: Facts, run_dir: Path) -> Command:
        raise NotImplementedError

    def averages_by_micro_batch(self, run: Run) -> bool:
        return False


def backend_of(config: Run) -> Backend:
    name = config.backend.name
    return backends.get(name) if name in backends.names() else _AbsentBackend(name)


def load_run(folder: RunFolder, state: State) -> LoadedRun:
    record = folder.read()
    state, steps = folder.result(state, record)
    facts = Facts(steps, None, record.digests)
    rows = [row for row in folder.rows() if _is_step(row["step"]) and (steps == record.steps or row["step"] <= steps)]
    return LoadedRun(
        id=shown_id(folder.path, record.id),
        name=record.name,
        path=folder.path,
        state=state,
        cause=folder.likely_cause() if state.state == "failed" else None,
        step=max(int(row["step"]) for row in rows) if rows else record.marker.saved_step(folder.path),
        config=record.run,
        facts=facts,
        sweeps=sweeps_of(folder.path),
        id_values=_id_values(record, facts),
        curves=_curves(rows),
        held_out=record.held_out,
        remarks=health.remarks(record.run, rows, folder.path, folder.path.name),
        spending=Spending.of(folder.path, record.run, rows, state),
        dropped_at=Limits.read(folder.path).until if state.stopped_by == "halving" else None,
    )


def task_difference(runs: Iterable[LoadedRun], metric: str) -> str | None:
    """Name what keeps the runs' values of this metric from being compared, if anything."""
    runs = list(runs)
    of_training = metric == "reward" or metric.startswith(("reward/", "pass@", "source/"))
    if not (of_training or metric.startswith(("eval_reward", "eval_pass@", "eval/"))):
        return None
    if len({grader(run.config, run.facts) for run in runs}) > 1:
        return "reward"
    if of_training:
        return "training data" if _differ(runs, [run.facts.digests.get("env.train_data") for run in runs]) else None
    left_out = {run.held_out.too_long for run in runs if run.held_out} - {None}
    # A record from before `held_out` has only the digest in its id, which covers the prompts' wording too.
    is_recorded = all(run.held_out for run in runs)
    rows = [run.held_out.digest if run.held_out and is_recorded else _eval_data(run) for run in runs]
    return "held-out rows" if len(left_out) > 1 or _differ(runs, rows) else None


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
        others = sorted(logged.difference(_USUAL_METRICS), key=lambda name: (not name.startswith("reward/"), name))
        return [metric for metric in _USUAL_METRICS if metric in logged] + others

    def bounds(self, metric: str) -> Bounds:
        """Return a metric's range. A reward's is not declared, so it is the usual one that holds all its values."""
        if metric in ("loss", "kl"):
            return UNBOUNDED
        curves = [run.curves[metric].values() for run in self.runs if metric in run.curves]
        low, high = min(map(min, curves), default=0), max(map(max, curves), default=0)
        usual = [(0, math.inf)] if _UNBOUNDED_ABOVE.fullmatch(metric) else [(0, 1), (-1, 1), (0, math.inf)]
        return next((bounds for bounds in usual if bounds[0] <= low and high <= bounds[1]), UNBOUNDED)

    def values_of(self, index: int) -> Row:
        """Return the varied values of the run at this index."""
        return {key: column[index] for key, column in self.varied.columns.items()}

    def run_rows(self) -> list[Row]:
        """Return a row a run: `id`, `name`, `dir`, `state`, `step`, `steps`, `seed`, what varied, cost, metrics."""
        rows, metrics = [], self.metrics
        for index, run in enumerate(self.runs):
            row: Row = {"id": run.id, "name": run.name, "dir": str(run.path), "state": run.state.state}
            row |= {"step": run.step, "steps": run.facts.steps, "seed": run.seed, **self.values_of(index)}
            row |= run.spending._asdict()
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
    folders = select_runs(references, root).folders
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


def _id_values(record: Record, facts: Facts) -> dict[str, Any]:
    backend = record.run.backend.name
    own_folder = f"{record.run.run.root}/{record.id}"
    found = {}
    for key, value in deciding_values(record.run, backend_of(record.run), facts, {}).items():
        if key.startswith("native."):
            key = f"native.{backend}.{key.removeprefix('native.')}"
        elif key.startswith("digest.") and value and "/" not in value:
            value = value[:12]
        found[key] = value.replace(own_folder, RUN_DIR) if isinstance(value, str) else value
    return found


def _curves(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """Collect each metric's finite values. Where a step was logged twice, the later line counts."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row["step"]):
        step = int(row["step"])
        for metric, value in row.items():
            if type(value) in (float, int) and abs(value) < _DIVERGED:
                curves[metric][step] = value
            elif metric in curves:
                curves[metric].pop(step, None)
    return {metric: curve for metric, curve in curves.items() if curve and metric != "step"}


def _is_step(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53 and value % 1 == 0


def _eval_data(run: LoadedRun) -> str | None:
    env = run.config.env
    name = str(env.eval_data or env.train_data) if env.is_portable else None
    return run.facts.digests.get("env.eval_data") or name


def _differ(runs: list[LoadedRun], digests: list[str | None]) -> bool:
    """Tell whether the runs' data differ. For a native env, each backend has its own file of the same problems."""
    readers = [None if run.config.env.is_portable else run.config.backend.name for run in runs]
    return len(set(zip(readers, digests, strict=True))) > len(set(readers))


def _varying(names: Iterable[str], runs: Sequence[LoadedRun]) -> dict[str, list[Any]]:
    seeds = [str(run.seed) for run in runs]
    columns = {name: [run.value(f"{name}.name" if name in GROUPS else name) for run in runs] for name in names}

    def is_seed(name: str) -> bool:
        """Tell whether the key is the seed, or a native key or variable that passes it on."""
        return name == SEED or (name.startswith(("native.", "env.variables.")) and [*map(str, columns[name])] == seeds)

    return {name: column for name, column in columns.items() if len({*map(hashable, column)}) > 1 and not is_seed(name)}
