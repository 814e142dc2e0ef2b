"""Reading a run's sample log, a line at a time: it may be far larger than memory."""

from __future__ import annotations

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.findings import Finding, warning
from rlrun.runtime import sample_log
from rlrun.runtime.metrics import from_json
from rlrun.runtime.sample_metrics import PASSING_SCORE

Sample = dict[str, Any]
"""A line of the log."""
FIELDS = {
    "step": int,
    "split": str,
    "source": str,
    "group": int,
    "prompt": str,
    "response": str,
    "answer": object,
    "score": int | float | str,
    "parts": dict,
    "tokens": int,
    "finish": str,
    "failure": str | None,
}


@dataclass(frozen=True)
class Filter:
    """Which samples of a step are wanted."""

    group: int | None = None
    failed: bool = False
    text: str = ""
    """To be found in the prompt, the response, an episode or the failure, in any letter case."""

    def takes(self, sample: Sample) -> bool:
        if self.group not in (None, sample["group"]) or (self.failed and not sample["failure"]):
            return False
        said = (one["content"] for one in sample.get("messages", ()))
        texts = sample["prompt"], sample["response"], sample["failure"] or "", *said
        return not self.text or any(self.text.casefold() in text.casefold() for text in texts)


class Log:
    """A run's sample log."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.steps = {split: sample_log.logged_steps(run_dir, split) for split in (sample_log.TRAIN, sample_log.EVAL)}
        self.findings: list[Finding] = []
        """A warning for each file that was not read whole."""

    def read(self, split: str, steps: Iterable[int], wanted: Filter) -> Iterator[Sample]:
        for step in steps:
            yield from filter(wanted.takes, self._read(sample_log.path_of(self.run_dir, split, step)))

    def _read(self, path: Path) -> Iterator[Sample]:
        problem = None
        try:
            with path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if sample := _parse(line):
                        yield sample
                    elif line.strip():
                        problem = problem or f"has lines that are no samples, such as line {number}. They are left out"
        except OSError as failure:  # A resume may just have dropped it.
            problem = f"cannot be read: {failure.strerror}"
        if problem:
            self.findings.append(warning("damaged-run-folder", f"{path} {problem}."))


def after_prompt(episode: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Return an episode's messages from the model's first turn. The prompt may have turns of its own."""
    messages: Sequence[Mapping[str, Any]] = episode["messages"]
    replies = [at for at, one in enumerate(messages) if one["role"] == "assistant"]
    return messages[min(replies[-episode["turns"] :], default=0) :]


def score_of(sample: Sample) -> float:
    return float(sample["score"])


def extremes(samples: Iterable[Sample], number: int, *, best: bool) -> list[Sample]:
    """Return the best or the worst samples, in that order. A score of NaN is the worst."""

    def rank(sample: Sample) -> tuple[bool, float]:
        score = score_of(sample)
        return (True, score) if score == score else (False, 0)

    return (heapq.nlargest if best else heapq.nsmallest)(number, samples, key=rank)


def groups_of(samples: Iterable[Sample]) -> Iterator[Sequence[Sample]]:
    return (list(group) for _, group in itertools.groupby(samples, key=lambda one: (one["step"], one["group"])))


def per_prompt(samples: Iterable[Sample]) -> list[dict[str, Any]]:
    """Return each prompt's figures, the hardest first."""
    sums: dict[tuple[str, str, str], list[float]] = {}
    for sample in samples:
        score = score_of(sample)
        figures = 1, score >= PASSING_SCORE, score, sample["tokens"], sample["finish"] == "length"
        key = sample["source"], sample["prompt"], json.dumps(sample["answer"])
        sums[key] = [total + figure for total, figure in zip(sums.get(key, [0] * 5), figures, strict=True)]
    rows = [
        {"source": source, "prompt": prompt, "answer": json.loads(answer), "samples": number}
        | {
            name: total / number
            for name, total in zip(("pass_rate", "score", "tokens", "truncated"), totals, strict=True)
        }
        for (source, prompt, answer), (number, *totals) in sums.items()
    ]
    return sorted(rows, key=lambda row: (row["pass_rate"], row["score"]))


def _parse(line: bytes) -> Sample | None:
    try:
        sample = json.loads(line)
        is_whole = all(isinstance(sample[name], kind) for name, kind in FIELDS.items())
        if "messages" in sample:
            texts = (one[name] for one in sample["messages"] for name in ("role", "content"))
            is_whole &= isinstance(sample["turns"], int) and all(isinstance(text, str) for text in texts)
        numbers = map(from_json, [sample["score"], *sample["parts"].values()])
        return sample if is_whole and all(isinstance(number, int | float) for number in numbers) else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
