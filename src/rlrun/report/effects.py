"""What changing one axis does, measured over the whole grid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rlrun.report.results import determines
from rlrun.report.stats import RISK, Estimate, difference, estimate, mean
from rlrun.report.variants import Variant, in_order

MOST_LEVELS = 8
"""An axis with more values is a search, to be read from its plot."""

Level = tuple[Hashable, ...]


@dataclass(frozen=True)
class Axis:
    keys: tuple[str, ...]
    """Several, where they were varied together."""
    levels: Sequence[Level]


@dataclass(frozen=True)
class Effect:
    axis: Axis
    level: Level
    """The change is from the axis's first level to this one."""
    change: Estimate
    pairs: int
    """Pairs of runs that differ in this alone."""
    seeds: int


def find_axes(settings: Sequence[Variant]) -> list[Axis]:
    """A key whose value follows from another's is on that one's axis: their effects cannot be told apart."""
    columns = {key: [setting.at([key]) for setting in settings] for key in settings[0].values}
    finest_first = sorted(columns, key=lambda key: -len(set(columns[key])))
    together = defaultdict(list)
    for key, column in columns.items():
        together[next(other for other in finest_first if determines(columns[other], column))].append(key)
    return [
        Axis(tuple(keys), sorted({setting.at(keys) for setting in settings}, key=in_order))
        for keys in together.values()
    ]


def find_effects(settings: Sequence[Variant], axes: Sequence[Axis]) -> list[Effect]:
    if len(axes) < 2:
        return []  # The ranking says it all.
    matched = [
        (axis, level, pairs)
        for axis in axes
        if len(axis.levels) <= MOST_LEVELS
        for level in axis.levels[1:]
        if (pairs := _pairs_by_seed(settings, axis, level))
    ]
    # The risk is shared out (Bonferroni), so that looking at many effects finds no more by luck than looking at one.
    return [
        Effect(axis, level, _change(pairs, RISK / len(matched)), sum(map(len, pairs)), len(pairs))
        for axis, level, pairs in matched
    ]


def lines_along(settings: Sequence[Variant], axis: Axis) -> list[dict[Level, Variant]]:
    """The settings in sets that differ only on this axis."""
    others = [key for key in settings[0].values if key not in axis.keys]
    lines = defaultdict[Level, dict[Level, Variant]](dict)
    for setting in settings:
        lines[setting.at(others)][setting.at(axis.keys)] = setting
    return list(lines.values())


def _pairs_by_seed(settings: Sequence[Variant], axis: Axis, level: Level) -> list[list[tuple[float, float]]]:
    pairs = defaultdict(list)
    for line in lines_along(settings, axis):
        if axis.levels[0] in line and level in line:
            before, after = line[axis.levels[0]].scores, line[level].scores
            for seed in before.keys() & after.keys():
                pairs[seed].append((before[seed], after[seed]))
    return list(pairs.values())


def _change(pairs_by_seed: Sequence[Sequence[tuple[float, float]]], risk: float) -> Estimate:
    """One number a seed: runs that share a seed share their luck, and so are not independent evidence."""
    before = [mean([first for first, _ in pairs]) for pairs in pairs_by_seed]
    after = [mean([second for _, second in pairs]) for pairs in pairs_by_seed]
    paired = estimate([second - first for first, second in zip(before, after, strict=True)], risk)
    # Changes that tie by luck would give an interval of no width.
    return paired if paired.margin else difference(after, before, risk)
