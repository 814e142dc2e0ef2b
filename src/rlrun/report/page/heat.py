"""Heat maps of the score over two axes at a time, and the scale of their shades and of the tables' bars."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlrun.report.analysis import Axis, Level, Report, lines_along
from rlrun.report.stats import Estimate
from rlrun.report.variants import Variant, overall

_MOST_MAPS = 6
_MOST_LEVELS = 16


@dataclass(frozen=True)
class Scale:
    """A range of scores, which maps a value to a percentage."""

    low: float
    high: float

    @classmethod
    def around(cls, estimates: Sequence[Estimate], *, centred: bool = False) -> Scale:
        """Build a scale that spans every interval; if centred, with 0 in the middle."""
        ends = [one.mean + side * (one.margin or 0) for one in estimates for side in (-1, 1)] or [0]
        reach = max(map(abs, ends))
        return cls(-reach, reach) if centred else cls(min(ends), max(ends))

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1) if self.high > self.low else 50


@dataclass(frozen=True)
class Cell:
    """The mean score of the variants at one place in a heat map."""

    score: Estimate
    runs: int
    is_partial: bool
    """Whether it lacks variants that other cells have, and so is not comparable with them."""


@dataclass(frozen=True)
class HeatMap:
    """The scores over two axes."""

    rows: Axis
    columns: Axis
    cells: Mapping[tuple[Level, Level], Cell]


def heat_maps(report: Report) -> tuple[list[HeatMap], Scale]:
    """Build the maps, and one scale for them all. It spans the intervals, so that noise looks flat."""
    axes = [axis for axis in report.axes if len(axis.levels) <= _MOST_LEVELS]
    pairs = itertools.islice(itertools.combinations(axes, 2), _MOST_MAPS)
    maps = [HeatMap(rows, columns, _cells(report, rows, columns)) for rows, columns in pairs]
    maps = [one for one in maps if one.cells]
    return maps, Scale.around([cell.score for one in maps for cell in one.cells.values()])


def _cells(report: Report, rows: Axis, columns: Axis) -> dict[tuple[Level, Level], Cell]:
    members = defaultdict[tuple[Level, Level], list[Variant]](list)
    for variant in report.grid:
        if variant.scores:
            members[variant.at(rows.keys), variant.at(columns.keys)].append(variant)
    whole = len(lines_along(report.grid, Axis(rows.keys + columns.keys, ())))
    return {place: _cell(variants, whole) for place, variants in members.items()}


def _cell(variants: list[Variant], whole: int) -> Cell:
    runs_by_seed = Counter(seed for variant in variants for seed in variant.scores)
    return Cell(overall(variants), runs_by_seed.total(), is_partial=min(runs_by_seed.values()) < whole)
