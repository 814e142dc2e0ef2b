"""The metrics of a step or an evaluation, from all the samples that it drew."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .metrics import Row, mean

PASSING_SCORE = 1.0
UNNAMED = {"train": "train", "eval": "held_out"}
"""For each split, the name of a data set that has none."""

Text = str | Callable[[], str]
"""A function is called only if its sample is kept, which spares decoding the others."""


@dataclass(frozen=True)
class Played:
    """What a sample has besides, if it is an episode with an env."""

    problem: str
    """Its row. Many may have one prompt."""
    messages: Sequence[Mapping[str, Any]]
    turns: int
    calls: int
    failed_calls: int


@dataclass(frozen=True)
class Sample:
    """One response, and its grade."""

    prompt: Text
    response: Text
    score: float
    """Before any penalty."""
    tokens: int
    finish: str
    """`stop`, `length`, `turns` or `error`."""
    answer: Any = None
    parts: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    """Why the reward gave no score."""
    source: str = ""
    """The name of its data set, if that has one."""
    row: int | None = None
    """Its index in a named held-out set."""
    played: Played | None = None


Group = Sequence[Sample]


def of_training(groups: Sequence[Group]) -> Row:
    samples = _all(groups)
    cut_off = [sample for sample in samples if sample.finish == "length"]
    row = {"reward": _score(samples), **_parts("reward", samples), **_pass_rates("pass", groups)}
    row |= {"samples": len(samples), "truncated": len(cut_off) / len(samples)}
    if cut_off:
        row["truncated_pass"] = mean(sample.score >= PASSING_SCORE for sample in cut_off)
    if compared := [group for group in groups if len(group) > 1]:
        row["flat_groups"] = mean(len({sample.score for sample in group}) == 1 for group in compared)
    if any(group[0].source for group in groups):
        row |= {f"source/{name}/reward": _score(_all(own)) for name, own in _by_source(groups, "train").items()}
    if any(sample.played for sample in samples):  # A framework's own figure would count the observations.
        row["response_tokens"] = mean(sample.tokens for sample in samples)
    return row | _of_episodes("", samples)


def of_evaluation(groups: Sequence[Group]) -> Row:
    """Each data set counts alike, whatever its size."""
    sets = _by_source(groups, "eval")
    rates = [_pass_rates("pass", own) for own in sets.values()]
    row = {"eval_reward": mean(_score(_all(own)) for own in sets.values())}
    row |= {f"eval_{name}": mean(one[name] for one in rates) for name in rates[0] if all(name in one for one in rates)}
    row["eval_truncated"] = mean(sample.finish == "length" for sample in _all(groups))
    if all(len(own) > 1 for own in sets.values()):
        row["eval_stderr"] = math.sqrt(sum(map(_variance_of_mean, sets.values()))) / len(sets)
    for name, own in sets.items():
        row |= _parts(f"eval/{name}", _all(own))
        if len(sets) > 1 or own[0][0].source:
            row |= {f"eval/{name}": _score(_all(own)), **_pass_rates(f"eval/{name}/pass", own)}
    return row | _of_episodes("eval_", _all(groups))


def _of_episodes(prefix: str, samples: Iterable[Sample]) -> Row:
    played = [sample.played for sample in samples if sample.played]
    row = {f"{prefix}turns": mean(one.turns for one in played)} if played else {}
    if calls := sum(one.calls for one in played):
        row[f"{prefix}tool_errors"] = sum(one.failed_calls for one in played) / calls
    return row


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that some of `k` samples pass, drawn without replacement (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _pass_rates(name: str, groups: Sequence[Group]) -> Row:
    counts = [(len(group), sum(sample.score >= PASSING_SCORE for sample in group)) for group in groups]
    return {f"{name}@{k}": mean(pass_at(k, *count) for count in counts) for k in _sizes(min(counts)[0])}


def _sizes(largest: int) -> Iterator[int]:
    yield from (2**power for power in range((largest - 1).bit_length()))
    yield largest


def _variance_of_mean(groups: Sequence[Group]) -> float:
    scores = [_score(group) for group in groups]
    centre = mean(scores)
    return mean((score - centre) * (score - centre) for score in scores) / (len(scores) - 1)


def _parts(prefix: str, samples: Iterable[Sample]) -> Row:
    """Average each part over the samples that have it."""
    values = defaultdict(list)
    for sample in samples:
        for name, value in sample.parts.items():
            values[name].append(value)
    return {f"{prefix}/{name}": mean(values[name]) for name in sorted(values)}


def _by_source(groups: Iterable[Group], split: str) -> dict[str, list[Group]]:
    sets = defaultdict(list)
    for group in groups:
        sets[group[0].source or UNNAMED[split]].append(group)
    return sets


def _all(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def _score(samples: Iterable[Sample]) -> float:
    return mean(sample.score for sample in samples)
