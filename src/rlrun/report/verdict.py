"""Judging whether the first variant of a ranking is the best, and what it would take to tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rlrun.report.contest import Contest, Scores
from rlrun.report.results import task_difference
from rlrun.report.stats import Estimate
from rlrun.report.variants import Variant

Outcome = Literal[
    "winner",
    "best_finalist",
    "within_noise",
    "one_seed",
    "two_seeds",
    "no_spread",
    "one_setting",
    "no_scores",
    "different_tasks",
    "lost_seeds",
]
_FEWEST_RUNS = 8
"""For a winner with two seeds. Where runs either learn or collapse, fewer often split by setting through luck."""


@dataclass(frozen=True)
class Verdict:
    """Whether the first variant of a ranking beats the others by more than the noise."""

    outcome: Outcome
    rival: int | None = None
    """The index of the first variant that the best does not clearly beat; for a winner, the runner-up's."""
    lead: Estimate | None = None
    """How far the best is ahead of that one: where a halving dropped it, if it did."""
    seeds: Mapping[int, int] = field(default_factory=dict)
    """By index, the seeds that would probably settle it: of the best, and of each that it does not clearly beat.
    It is empty if one of those is too close for that."""

    @property
    def seeds_needed(self) -> int | None:
        return self.seeds.get(0)


def judge(ranked: Sequence[Variant], metric: str = "eval_reward", *, minimize: bool = False) -> Verdict:
    verdict = _by_scores(ranked, -1 if minimize else 1)
    scored = [run for variant in ranked for run in variant.runs if run.seed in variant.scores]
    if verdict.rival is not None and task_difference(scored, metric):
        return Verdict("different_tasks")
    if verdict.outcome in ("winner", "best_finalist", "two_seeds") and ranked[0].lost_seeds:
        return replace(verdict, outcome="lost_seeds", seeds={})
    return verdict


def _by_scores(ranked: Sequence[Variant], sign: int) -> Verdict:
    """Judge the finalists, and then the best beside each variant that a halving dropped, at the step where it did."""
    scores = {index: variant.scores for index, variant in enumerate(ranked) if variant.scores}
    if not scores:
        return Verdict("no_scores")
    verdict = _against(scores, list(scores)[1:], sign) if len(scores) > 1 else Verdict("one_setting")
    for step in sorted(ranked[0].earlier, reverse=True):
        then = {index: variant.earlier[step] for index, variant in enumerate(ranked) if variant.earlier.get(step)}
        dropped = [index for index in then if ranked[index].dropped_at == step]
        if verdict.outcome in ("winner", "one_setting") and dropped and 0 in then:
            earlier = _against(then, dropped, sign)
            if earlier.outcome == "two_seeds" and len(scores) == 1:
                return earlier
            if earlier.outcome != "winner":
                outcome = "best_finalist" if len(scores) > 1 else earlier.outcome
                return replace(earlier, outcome=outcome, seeds={})
            verdict = verdict if verdict.lead else earlier
    return verdict


def _against(scores: dict[int, Scores], rivals: Sequence[int], sign: int) -> Verdict:
    signed = {index: {seed: sign * score for seed, score in own.items()} for index, own in scores.items()}
    contest = Contest(signed[0], [own for index, own in signed.items() if index])
    leads = {index: contest.lead(signed[index]) for index in rivals}
    unbeaten = [index for index, lead in leads.items() if not (lead.mean > 0 and lead.excludes_zero)]
    if not unbeaten:
        if len(scores[0]) == 2 and sum(map(len, scores.values())) < _FEWEST_RUNS:
            return Verdict("two_seeds", rivals[0], leads[rivals[0]], dict.fromkeys([0, *rivals], 3))
        return Verdict("winner", rivals[0], leads[rivals[0]])
    rival = unbeaten[0]
    if min(len(scores[0]), len(scores[rival])) < 2:
        return Verdict("one_seed", rival, leads[rival])
    if leads[rival].margin is None:
        return Verdict("no_spread", rival, leads[rival])
    seeds = {index: needed for index in unbeaten if (needed := contest.seeds_to_show(signed[index]))}
    is_in_reach = len(seeds) == len(unbeaten)
    return Verdict("within_noise", rival, leads[rival], {0: max(seeds.values()), **seeds} if is_in_reach else {})
