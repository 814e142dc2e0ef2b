"""Plots as inline SVG. Their text stays text, and the page's style sheet colours it for light or dark."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlrun.report import wording
from rlrun.report.analysis import MOST_LEVELS, Axis, Level, Report, lines_along
from rlrun.report.measure import UNITS, Measure
from rlrun.report.results import LoadedRun
from rlrun.report.stats import Bounds, Estimate, estimate
from rlrun.report.variants import Variant, overall

COLORS = ("#3b7dd8", "#e8822a", "#2ca57c", "#d9525e", "#9670d6", "#b59a1f", "#d873b8", "#3fb0c9")
_GREY = "#8a909a"
_MOST_POINTS = 200
_LONGEST_LABEL = 24
_LARGE, _SMALL = (5.2, 3.2), (4.0, 2.3)
_STYLE: dict[str, Any] = {
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _GREY,
    "grid.alpha": 0.25,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.minor.size": 0,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "rlrun",
    "text.parse_math": False,
    "axes.formatter.useoffset": False,
}
_styled = matplotlib.style.context(["default", _STYLE])


@_styled
def curves(variants: Sequence[Variant], metric: str, measure: Measure, bounds: Bounds) -> Markup:
    """Plot each variant's mean over the seeds that reached a step, with its 95% band, and the ranked metric's seeds."""
    is_ranked = metric == measure.metric
    figure, plot = _figure(_LARGE if is_ranked else _SMALL)
    bands = [_band(variant, metric, measure, bounds) for variant in variants]
    for index, variant in enumerate(variants if is_ranked else ()):
        seeds = [
            [(_place([run], step, measure), run.curves[metric][step]) for step in _thinned(run.curves[metric])]
            for run in variant.runs
            if metric in run.curves
        ]
        plot.add_collection(LineCollection(seeds, colors=COLORS[index], linewidths=0.5, gid=f"seeds-{index}"))
    for index, band in enumerate(bands):
        dots = "o" if len(band) <= (20 if is_ranked else 1) else ""
        means = [point.mean for point in band.values()]
        plot.plot(
            list(band), means, color=COLORS[index], lw=1.6, marker=dots, ms=3, gid=f"line-{index}", zorder=9 - index / 9
        )
    # Two seeds give a band so wide that it would flatten the curves; it may run off the plot instead.
    low, high = plot.get_ylim()
    for index, band in enumerate(bands):
        lows = [float("nan") if point.low is None else point.low for point in band.values()]
        highs = [float("nan") if point.high is None else point.high for point in band.values()]
        plot.fill_between(list(band), lows, highs, color=COLORS[index], lw=0, gid=f"band-{index}")
    room = (high - low) / 3
    plot.set_ylim(max(plot.get_ylim()[0], low - room), min(plot.get_ylim()[1], high + room))
    if is_ranked and isinstance(read_at := measure.cost or measure.step, int | float):
        plot.axvline(read_at, color=_GREY, lw=0.8, ls=":")
    plot.xaxis.set_major_locator(MaxNLocator(6, integer=measure.by != "gpu_hours", steps=[1, 2, 5, 10], min_n_ticks=1))
    plot.set_xlabel(UNITS[measure.by] if measure.by else "step")
    return _svg(figure)


def along(report: Report, axis: Axis, words: wording.Wording) -> Iterator[tuple[str, Markup]]:
    """Plot the score against an axis; for a search over numbers, against each of its keys."""
    scored = [variant for variant in report.grid if variant.score]
    numeric = [key for key in axis.keys if all(type(variant.values[key]) in (int, float) for variant in scored)]
    if len(axis.levels) > MOST_LEVELS and numeric:
        yield from ((words.headings[key], _scatter(scored, key)) for key in numeric)
    else:
        yield words.axis(axis), _slopes(scored, axis)


@_styled
def _slopes(variants: Sequence[Variant], axis: Axis) -> Markup:
    figure, plot = _figure(_SMALL)
    places = {level: place for place, level in enumerate(axis.levels)}
    lines = lines_along(variants, axis)
    shown = [sorted(_points(line, places)) for line in lines[:: 1 + len(lines) // _MOST_POINTS]]
    plot.add_collection(LineCollection(shown, colors=_GREY, linewidths=0.8, alpha=0.5))
    plot.plot(*zip(*(point for line in shown for point in line), strict=True), "o", color=_GREY, ms=3)
    if whole := [line for line in lines if len(line) == len(places)]:
        scores = [overall([line[level] for line in whole]) for level in places]
        means = [score.mean for score in scores]
        ends = [(score.mean, score.mean) if score.margin is None else (score.low, score.high) for score in scores]
        margins = [[abs((end[side] or 0) - mean) for end, mean in zip(ends, means, strict=True)] for side in (0, 1)]
        plot.errorbar(list(places.values()), means, margins, color=COLORS[0], lw=2, elinewidth=1, marker="o", zorder=3)
    labelled = axis.levels[:: 1 + len(places) // 13]
    labels = [_shortened(wording.level(level)) for level in labelled]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, labels)) * len(labels) > 40 else {}
    plot.set_xticks([places[level] for level in labelled], labels, **slant)
    plot.set_xlim(-0.3, len(places) - 0.7)
    return _svg(figure)


@_styled
def _scatter(variants: Sequence[Variant], key: str) -> Markup:
    figure, plot = _figure(_SMALL)
    values = [variant.values[key] for variant in variants]
    plot.plot(
        values, [variant.score.mean for variant in variants if variant.score], "o", color=COLORS[0], ms=3.5, alpha=0.7
    )
    if 0 < 30 * min(values) < max(values):
        plot.set_xscale("log")
        plot.xaxis.set_major_formatter("{x:g}")
        plot.minorticks_off()
    return _svg(figure)


def _points(line: Mapping[Level, Variant], places: Mapping[Level, int]) -> list[tuple[int, float]]:
    return [(places[level], variant.score.mean) for level, variant in line.items() if variant.score]


def _band(variant: Variant, metric: str, measure: Measure, bounds: Bounds) -> dict[float, Estimate]:
    band = {}
    for step in _thinned({step for run in variant.runs for step in run.curves.get(metric, ())}):
        runs = [run for run in variant.runs if step in run.curves.get(metric, ())]
        band[_place(runs, step, measure)] = estimate([run.curves[metric][step] for run in runs]).within(bounds)
    return band


def _thinned(steps: Iterable[int]) -> list[int]:
    ordered = sorted(steps)
    return ordered[:: 1 + len(ordered) // _MOST_POINTS] + ordered[-1:]


def _place(runs: Sequence[LoadedRun], step: int, measure: Measure) -> float:
    """Return where a step lies on the horizontal axis."""
    return fmean(run.cost_at(measure.by, step) for run in runs) if measure.by else step


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"


def _figure(size: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    plot = figure.add_subplot()
    plot.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    return figure, plot


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    svg = text.getvalue()
    svg = re.sub(r'<g id="(line|band|seeds)-(\d+)"', r'<g class="\1" data-setting="\2"', svg[svg.index("<svg") :])
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg))  # Every plot has the same ids, and a page may not.
