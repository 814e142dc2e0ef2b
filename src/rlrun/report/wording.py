"""The words and figures that the terminal and the page share."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rlrun.config.overrides import format_value
from rlrun.findings import count
from rlrun.report.analysis import Axis, Effect, Report
from rlrun.report.stats import Estimate
from rlrun.report.variants import Variant

EFFECTS_METHOD = (
    "An axis's effect comes from pairs of runs that differ in it alone. The intervals hold together at 95%."
)


class Wording:
    """A report's sentences, headings and number format."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.headings = _headings(list(report.results.varied.columns))
        self._format = _number_format(score for variant in report.variants for score in variant.scores.values())

    def summary(self) -> str:
        states = Counter(run.state.state for run in self._report.results.runs)
        tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        return f"{count(states.total(), 'run')} in {count(len(self._report.variants), 'setting')}: {tally}."

    def method(self) -> str:
        order = "lowest" if self._report.measure.minimize else "highest"
        return f"Ranked by {self._report.measure}, {order} first: the mean over seeds, with its 95% interval."

    def verdict(self) -> tuple[str, str]:
        """Return a headline, and the sentences that explain it."""
        verdict, variants = self._report.verdict, self._report.variants
        if verdict.outcome == "no_scores":
            return "No verdict", "No run has a score."
        if verdict.outcome == "different_tasks":
            return "No verdict", "The settings were not scored alike: they differ in their reward or their data."
        if verdict.rival is None or verdict.lead is None:
            return "No verdict", "Only one setting has a score, so there is nothing to compare."
        best = variants[0]
        lead = f"#1 ({self.variant(best)}) leads #{verdict.rival + 1} by {self.estimate(verdict.lead)}"
        if verdict.outcome == "one_seed":
            alone = 1 if len(best.scores) == 1 else verdict.rival + 1
            advice = "Add seeds, as in run.seed=0,1,2."
            return "No verdict", f"{lead}, but #{alone} has one seed, which cannot tell that from luck. {advice}"
        if verdict.outcome == "no_spread":
            return "No verdict", f"{lead}, but no score changes with the seed, so the noise cannot be measured."
        if verdict.outcome == "within_noise":
            return "No clear winner", f"{lead}, which is within noise."
        if verdict.outcome == "lost_seeds":
            lost = f"{best.lost_seeds} of its {len(best.runs)} seeds failed or have no score"
            return "No verdict", f"{lead}, but {lost}, so it is judged only by those that went well."
        others = "every other setting" + ("" if variants[-1].scores else " that has a score")
        absent = len(best.runs) - len(best.scores)
        but = f" That leaves out {absent} of its {len(best.runs)} seeds." if absent else ""
        return "A clear winner", f"{lead}, and is ahead of {others} by more than the noise.{but}"

    def variant(self, variant: Variant) -> str:
        return " ".join(f"{self.headings[key]}={label(value)}" for key, value in variant.values.items())

    def axis(self, axis: Axis) -> str:
        return " / ".join(self.headings[key] for key in axis.keys)

    def number(self, value: float, sign: str = "") -> str:
        return format(value, f"{sign}z{self._format if abs(value) < 1e9 else '.3g'}")

    def estimate(self, estimate: Estimate | None, sign: str = "") -> str:
        if estimate is None:
            return "-"
        margin = "" if estimate.margin is None else f" ± {self.number(estimate.margin)}"
        return self.number(estimate.mean, sign) + margin


def significance(effect: Effect) -> str:
    if effect.change.margin is None:
        return "one seed" if effect.seeds == 1 else "no spread"
    return "clear" if effect.change.excludes_zero else "within noise"


def seeds(variant: Variant) -> str:
    scored, planned = len(variant.scores), len(variant.runs)
    return str(scored) if scored == planned else f"{scored} of {planned}"


def level(values: Iterable[Any]) -> str:
    return " / ".join(map(label, values))


def label(value: Any) -> str:
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    text = value if isinstance(value, str) else format_value(value)
    return text if text.isprintable() else repr(text)[1:-1]


def _headings(keys: list[str]) -> dict[str, str]:
    """Use each key's last part as its heading, unless two would read alike."""
    last = {key: key.rpartition(".")[2] for key in keys if not key.startswith("digest.")}
    uses = Counter(last.values())
    return {key: label(last[key] if uses[last.get(key, "")] == 1 else key) for key in keys}


def _number_format(values: Iterable[float]) -> str:
    """Choose one number of decimals for all scores, which gives the typical one three or four digits."""
    typical = statistics.median([abs(value) for value in values if value] or [1])
    power = math.floor(math.log10(typical))
    digits = 3 if power < 0 else 4
    return ".3g" if power < -4 else f".{max(0, digits - 1 - power)}f"
