"""A report as JSON or CSV."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, TextIO

from rlrun.config.overrides import format_value
from rlrun.report.analysis import Effect, Report
from rlrun.report.measure import UNITS
from rlrun.report.results import Row
from rlrun.report.variants import Variant
from rlrun.report.wording import Wording

_NO_SCORE = {"mean": None, "low": None, "high": None}
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def run_rows(report: Report) -> list[Row]:
    """Return a row for each run, with the score that the ranking used."""
    scored = {run for variant in report.variants for run in variant.runs if run.seed in variant.scores}
    measure = report.measure
    rows = report.results.run_rows()
    for run, row in zip(report.results.runs, rows, strict=True):
        row["score"], row["score_step"] = (measure.score(run), measure.step_of(run)) if run in scored else (None, None)
    return rows


def variant_rows(report: Report) -> list[Row]:
    measured = {"metric": report.measure.metric, "step": report.measure.step}
    return [
        {"rank": rank if variant.score else None, **variant.values, **measured, **_score(variant, report)}
        for rank, variant in enumerate(report.variants, 1)
    ]


TABLES: dict[str, Callable[[Report], list[Row]]] = {
    "run": run_rows,
    "setting": variant_rows,
    "step": lambda report: report.results.step_rows(),
}


def to_json(report: Report) -> dict[str, Any]:
    verdict, best = report.verdict, report.checkpoint
    return {
        "measure": asdict(report.measure),
        "varied": list(report.results.varied.columns),
        "verdict": {
            "outcome": verdict.outcome,
            "rival": verdict.rival,
            "lead": verdict.lead and verdict.lead.to_json(),
            "message": ". ".join(Wording(report).verdict()),
            "seeds_needed": verdict.seeds_needed,
            "commands": list(report.seed_commands),
        },
        "checkpoint": best
        and {"run": best.run.id, "step": best.step, "eval_reward": best.eval_reward, "command": best.command},
        "settings": [
            {
                "values": variant.values,
                **_score(variant, report),
                "runs": [run.id for run in variant.runs],
                "scores": [variant.shown_scores.get(run.seed) for run in variant.runs],
            }
            for variant in report.variants
        ],
        "effects": [_effect(effect) | {"step": report.grid_measure.step} for effect in report.effects],
        "runs": run_rows(report),
        "findings": [caveat.to_json() for caveat in report.caveats],
    }


def write_csv(rows: Iterable[Row], stream: TextIO, headings: Iterable[str] = ()) -> None:
    """Write rows under their keys. Give `headings` to have those even where there is no row."""
    writer, rows = csv.writer(stream), iter(rows)
    first = list(itertools.islice(rows, 1))
    if headings := list(first[0] if first else headings):
        writer.writerow(map(_cell, headings))
        writer.writerows(map(_cell, row.values()) for row in itertools.chain(first, rows))


def _score(variant: Variant, report: Report) -> Row:
    score = {"seeds": len(variant.scores), **(variant.score.to_json() if variant.score else _NO_SCORE)}
    return score | {by: variant.cost(by, report.measure) for by in UNITS} | {"dropped_at": variant.dropped_at}


def _effect(effect: Effect) -> dict[str, Any]:
    levels = {"keys": effect.axis.keys, "from": effect.axis.levels[0], "to": effect.level}
    evidence = {"clear": effect.change.excludes_zero, "pairs": effect.pairs, "seeds": effect.seeds}
    return {**levels, **effect.change.to_json(), **evidence}


def _cell(value: Any) -> Any:
    """Format a CSV cell. A formula gets a leading apostrophe, and a terminal's control characters are escaped."""
    if isinstance(value, bool | list | dict):
        return format_value(value)
    if not isinstance(value, str):
        return value
    text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], value)
    return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text
