"""Whether the best variant is really the best.

Some variant always comes first. It is called the winner only if a two-sided test puts it ahead of every other. That
pays for having picked it from many: the more equal variants there are, the closer the runner-up comes by luck.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rlrun.report import tasks
from rlrun.report.stats import Estimate, difference, pooled_difference
from rlrun.report.variants import Variant

Outcome = Literal[
    "winner", "within_noise", "one_seed", "no_spread", "one_setting", "no_scores", "different_tasks", "lost_seeds"
]


@dataclass(frozen=True)
class Verdict:
    """Whether the first variant of a ranking beats the others by more than the noise."""

    outcome: Outcome
    rival: int | None = None
    """The index of the first variant that the best does not clearly beat; for a winner, the runner-up's."""
    lead: Estimate | None = None
    """How far the best is ahead of that one."""


def judge(ranked: Sequence[Variant], metric: str = "eval_reward") -> Verdict:
    verdict = _by_scores(ranked)
    scored = [run for variant in ranked for run in variant.runs if run.seed in variant.scores]
    if verdict.rival is not None and tasks.difference(scored, metric):
        return Verdict("different_tasks")
    if verdict.outcome == "winner" and ranked[0].lost_seeds:
        return replace(verdict, outcome="lost_seeds")
    return verdict


def _by_scores(ranked: Sequence[Variant]) -> Verdict:
    scores = [list(variant.scores.values()) for variant in ranked if variant.scores]
    if len(scores) < 2:
        return Verdict("one_setting" if scores else "no_scores")
    best, *others = scores
    # Seeds can tie by luck on a small evaluation set. The noise is then taken from the other variants.
    pooled_margins: dict[int, float | None] = {}
    leads = []
    for index, other in enumerate(others, 1):
        gap = difference(best, other)
        if min(len(best), len(other)) < 2:
            return Verdict("one_seed", index, Estimate(abs(gap.mean), None))
        if gap.margin is None and len(other) not in pooled_margins:
            pooled_margins[len(other)] = pooled_difference(best, other, scores).margin
        lead = Estimate(abs(gap.mean), gap.margin or pooled_margins[len(other)])
        if not lead.excludes_zero:
            return Verdict("no_spread" if lead.margin is None else "within_noise", index, lead)
        leads.append(lead)
    return Verdict("winner", 1, leads[0])
