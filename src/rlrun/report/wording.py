"""The words and figures that the terminal and the page share."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from rlrun.config.overrides import format_value
from rlrun.findings import count
from rlrun.plan.costs import in_figures
from rlrun.report.analysis import Axis, Effect, Report
from rlrun.report.caveats import UNEQUAL
from rlrun.report.contest import MOST_SEEDS
from rlrun.report.measure import UNITS
from rlrun.report.stats import Estimate
from rlrun.report.variants import Variant

_SEEDS_SHOWN = 6
_COMMANDS_SHOWN = 4


class Wording:
    """A report's sentences, headings and number format."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.headings = _headings(list(report.results.varied.columns))
        self._format = _number_format(score for variant in report.variants for score in variant.shown_scores.values())

    def summary(self) -> str:
        states = Counter(run.state.state for run in self._report.results.runs)
        tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        spent = [run.spending for run in self._report.results.runs]
        hours = sum(one.gpu_hours or 0 for one in spent)
        cost = count(sum(one.samples for one in spent), "sample") + (
            f" and {in_figures(hours)} GPU-hours" if hours else ""
        )
        settings = count(len(self._report.variants), "setting")
        return f"{count(states.total(), 'run')} in {settings}: {tally}. They took {cost}."

    def method(self) -> str:
        order = "lowest" if self._report.measure.minimize else "highest"
        return f"Ranked by {self._report.measure}, {order} first: the mean over seeds, with its 95% interval."

    def effects_method(self) -> str:
        report = self._report
        where = f", at step {report.grid_measure.step}, before any was dropped" * (report.grid is not report.variants)
        source = f"An axis's effect comes from pairs of runs that differ in it alone{where}."
        return f"{source} The intervals hold together at 95%."

    def verdict(self) -> tuple[str, str]:
        """Return a headline, and the sentences that explain it."""
        verdict, variants = self._report.verdict, self._report.variants
        if verdict.outcome == "no_scores":
            return "No verdict", "No run has a score."
        if verdict.outcome == "different_tasks":
            return "No verdict", "The settings were not scored alike: they differ in their reward or their data."
        if verdict.rival is None or verdict.lead is None:
            return "No verdict", "Only one setting has a score, so there is nothing to compare."
        best, rival = variants[0], f"#{verdict.rival + 1}"
        dropped_at, gap = variants[verdict.rival].dropped_at, self.estimate(verdict.lead)
        lead = f"#1 ({self.variant(best)}) leads {rival} by {gap}"
        then = f" at step {dropped_at}, where that was dropped" if dropped_at else ""
        lead, is_behind = lead + then, verdict.lead.mean < 0
        deficit = f"it was behind {rival} by {self.number(-verdict.lead.mean)}"
        standing = deficit if is_behind else f"its lead over {rival} was only {gap}"
        if verdict.outcome == "best_finalist":
            beaten = f"#1 ({self.variant(best)}) is ahead of the other finalists by more than the noise"
            return "The best finalist", f"{beaten}. But {standing}{then}."
        if is_behind:
            return "No verdict", f"Only #1 ({self.variant(best)}) was trained this far, and {standing}{then}."
        if verdict.outcome == "one_seed":
            alone = 1 if len(best.scores) == 1 else verdict.rival + 1
            advice = "Add seeds, as in run.seed=0,1,2."
            return "No verdict", f"{lead}, but #{alone} has one seed, which cannot tell that from luck. {advice}"
        if verdict.outcome == "no_spread":
            return "No verdict", f"{lead}, but no score changes with the seed, so the noise cannot be measured."
        if verdict.outcome == "within_noise":
            return "No clear winner", f"{lead}, which is within noise.{'' if dropped_at else self._seeds_needed()}"
        if verdict.outcome == "two_seeds":
            return "No verdict", f"{lead}, but two seeds can both be lucky.{self._seeds_needed()}"
        if verdict.outcome == "lost_seeds":
            lost = f"{best.lost_seeds} of its {len(best.runs)} seeds failed or have no score"
            return "No verdict", f"{lead}, but {lost}, so it is judged only by those that went well."
        others = "every other setting" + ("" if variants[-1].shown_scores else " that has a score")
        others += ", as far as each was trained," if any(variant.dropped_at for variant in variants) else ""
        absent = len(best.runs) - len(best.scores)
        but = f" That leaves out {absent} of its {len(best.runs)} seeds." if absent else ""
        return "A clear winner", f"{lead}, and is ahead of {others} by more than the noise.{but}"

    def next_steps(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Yield sentences, each with the commands that go with it."""
        commands, best = self._report.seed_commands, self._report.checkpoint
        if len(commands) > _COMMANDS_SHOWN:
            seeds = f"sweep.seeds={self._report.verdict.seeds_needed} in place of its seeds"
            yield f"To add them, repeat the sweep with {seeds}, or run the {len(commands)} commands in --json.", []
        elif commands:
            yield "To add them:", commands
        if best:
            where = f"step {best.step} of {best.run.id} (seed {best.run.seed})"
            yield f"The best checkpoint of #1 is {where}, with eval_reward {best.eval_reward:.3g}:", [best.command]

    @cached_property
    def costs(self) -> dict[str, list[str]]:
        """The columns of what each variant had spent where it is scored, for the costs that differ."""
        report, columns = self._report, {}
        for by, unit in UNITS.items():
            spent = [variant.cost(by, report.measure) for variant in report.variants]
            if UNEQUAL * min(filter(None, spent), default=0) < max(filter(None, spent), default=0):
                columns[unit] = [in_figures(cost) if cost else "-" for cost in spent]
        return columns

    def score(self, variant: Variant) -> str:
        score = variant.shown_score
        if score is None or score.low is None or score.high is None:
            return self.estimate(score)
        return f"{self.number(score.mean)} ({self.number(score.low)} to {self.number(score.high)})"

    def by_seed(self, variant: Variant) -> str:
        scores = [variant.shown_scores.get(run.seed) for run in variant.runs]
        if len(scores) > _SEEDS_SHOWN and (known := variant.shown_scores.values()):
            return f"{self.number(min(known))} to {self.number(max(known))}"
        return (
            ""
            if not variant.shown_scores
            else " ".join("-" if score is None else self.number(score) for score in scores[:_SEEDS_SHOWN])
        )

    def _seeds_needed(self) -> str:
        verdict = self._report.verdict
        if verdict.seeds_needed is None:
            return f" So small a lead would take over {MOST_SEEDS} seeds to show."
        more = max(needed - len(self._report.variants[index].scores) for index, needed in verdict.seeds.items())
        added = f"up to {count(more, 'more seed')} of {len(verdict.seeds)} settings"
        return f" There are too few seeds: if the lead is real, {added} would probably show it."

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
    scored, planned = len(variant.shown_scores), len(variant.runs)
    return str(scored) if scored == planned else f"{scored} of {planned}"


def standing(variant: Variant) -> str:
    if variant.dropped_at:
        return f"dropped at step {variant.dropped_at}"
    stopped = sum(run.state.stopped_by in ("rule", "budget") for run in variant.runs)
    return f"{stopped} stopped" if stopped else ""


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
