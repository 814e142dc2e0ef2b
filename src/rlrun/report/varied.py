"""What varies between runs, found in their configs, so that they need not come from one sweep."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlrun.config.overrides import format_value
from rlrun.report.run import LoadedRun

GROUPS = ("backend", "model", "algorithm", "env", "hardware")
SEED = "run.seed"


@dataclass(frozen=True)
class Varied:
    columns: Mapping[str, Sequence[Any]]
    """For each group or key that tells the runs apart, every run's value. The seed is not among them."""
    followers: Sequence[str]
    """Keys that vary only along with those, as a model's size does with its name."""


def find_varied(runs: Sequence[LoadedRun]) -> Varied:
    swept = dict.fromkeys(axis for run in runs for sweep in run.sweeps for axis in sweep.axes)
    leaders = _varying([*swept, *GROUPS], runs)
    deciding = dict.fromkeys(key for run in runs for key in run.deciding)
    named = {*leaders, *(f"{group}.name" for group in GROUPS)}
    others = _varying((key for key in deciding if key not in named), runs)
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
        """A native key or a variable may hand the seed on."""
        return name == SEED or (name.startswith(("native.", "env.variables.")) and [*map(str, columns[name])] == seeds)

    return {name: column for name, column in columns.items() if len({*map(hashable, column)}) > 1 and not is_seed(name)}
