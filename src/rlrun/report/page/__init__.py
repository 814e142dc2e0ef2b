"""A report as one HTML file that needs no network. It needs the `plots` extra."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined

from rlrun import __version__
from rlrun.findings import count
from rlrun.report import wording
from rlrun.report.analysis import Report
from rlrun.report.page import charts
from rlrun.report.page.heat import Scale, heat_maps
from rlrun.report.stats import Estimate

_MOST_METRICS = 18
_MOST_AXES = 12


def render(report: Report, title: str) -> str:
    templates = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"label": wording.label, "level": wording.level, "counted": count}
    words = wording.Wording(report)
    drawn = report.variants[: len(charts.COLORS)]
    logged = {metric for variant in drawn for run in variant.runs for metric in run.curves}
    metrics = [metric for metric in dict.fromkeys([report.measure.metric, *report.results.metrics]) if metric in logged]
    scores = [variant.score for variant in report.variants if variant.score]
    axis_charts = [chart for axis in report.axes for chart in charts.along(report, axis, words)] if scores else []
    return templates.get_template("page.html").render(
        title=title,
        version=__version__,
        report=report,
        words=words,
        wording=wording,
        drawn=list(zip(drawn, charts.COLORS, strict=False)),
        curves=[
            (metric, charts.curves(drawn, metric, report.measure, report.results.bounds(metric)))
            for metric in metrics[:_MOST_METRICS]
        ],
        axis_charts=axis_charts[:_MOST_AXES],
        heat_maps=heat_maps(report),
        score_scale=Scale.around(
            [*scores, *(Estimate(one, None) for own in report.variants for one in own.scores.values())]
        ),
        effect_scale=Scale.around([effect.change for effect in report.effects], centred=True),
    )
