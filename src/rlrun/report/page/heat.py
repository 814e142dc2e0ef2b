"""Heat maps of the score over two axes at a time, and the scale of their shades and of the tables' bars."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlrun.report.analysis import Report
from rlrun.report.effects import Axis, Level, lines_along
from rlrun.report.stats import Estimate
from rlrun.report.variants import Variant, overall


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def around(cls, estimates: Sequence[Estimate], *, centred: bool = False) -> Scale:
        """Wide enough for every interval; if centred, with 0 in the middle."""
        ends = [one.mean + side * (one.margin or 0) for one in estimates for side in (-1, 1)] or [0]
        reach = max(map(abs, ends))
        return cls(-reach, reach) if centred else cls(min(ends), max(ends))

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1) if self.high > self.low else 50


_MOST_MAPS = 6
_MOST_LEVELS = 16


@dataclass(frozen=True)
class Cell:
    score: Estimate
    runs: int
    is_partial: bool
    """It lacks settings that other cells have, so the two are not like for like."""


@dataclass(frozen=True)
class HeatMap:
    rows: Axis
    columns: Axis
    cells: Mapping[tuple[Level, Level], Cell]


def heat_maps(report: Report) -> tuple[list[HeatMap], Scale]:
    """The maps, and one scale for them all. It spans the intervals, so that mere noise looks flat."""
    axes = [axis for axis in report.axes if len(axis.levels) <= _MOST_LEVELS]
    pairs = itertools.islice(itertools.combinations(axes, 2), _MOST_MAPS)
    maps = [HeatMap(rows, columns, cells) for rows, columns in pairs if (cells := _cells(report, rows, columns))]
    return maps, Scale.around([cell.score for one in maps for cell in one.cells.values()])


def _cells(report: Report, rows: Axis, columns: Axis) -> dict[tuple[Level, Level], Cell]:
    members = defaultdict[tuple[Level, Level], list[Variant]](list)
    for setting in report.settings:
        if setting.scores:
            members[setting.at(rows.keys), setting.at(columns.keys)].append(setting)
    whole = len(lines_along(report.settings, Axis(rows.keys + columns.keys, ())))
    return {place: _cell(settings, whole) for place, settings in members.items()}


def _cell(settings: list[Variant], whole: int) -> Cell:
    runs_by_seed = Counter(seed for setting in settings for seed in setting.scores)
    return Cell(overall(settings), runs_by_seed.total(), is_partial=min(runs_by_seed.values()) < whole)
