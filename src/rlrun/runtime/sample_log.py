"""The sample log: a file of JSON Lines in `samples/` for each step and each evaluation.

A file appears whole or not at all, so a kill never leaves half a step. Adapters import this as `rlrun_samples`, from a
copy in the run folder, which is why its imports are relative.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from . import metrics, sample_metrics
from .files import write_atomically
from .sample_metrics import UNNAMED, Group, Played, Sample, Text
from .secrets import Redactor, hub_token, secret_values
from .state import read_state

FOLDER = "samples"
SPEC_FILE = "env/samples.json"
METRICS_FILE = "sample-metrics.jsonl"
"""Where adapters leave the samples' metrics, for the supervisor."""
TRAIN, EVAL = "train", "eval"
_USERS_FIELDS = ("prompt", "response", "answer", "parts", "failure")
_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


@dataclass(frozen=True)
class Spec:
    """`samples.json`: what a run keeps of its samples."""

    groups: int | None = 0
    """Those kept from each step; None keeps all."""
    secrets: Sequence[str] = ()
    mode: int = 0o666
    """The log quotes the data, so it is no more readable than that."""


def graded(result: Any, problem: str, response: Text, tokens: int, finish: str) -> Sample:
    """Build a sample from the final result of the run's reward."""
    answer, _, prompt, *tags = _parsed(problem)
    tag = tags[0] if tags else {}
    failure = result.failure.message if result.failure else None
    grade = float(result.score), int(tokens), finish, answer, result.extras, failure
    return Sample(prompt, response, *grade, tag.get("set", ""), tag.get("row"))


def played(result: Any, problem: str, transcript: Mapping[str, Any]) -> Sample:
    """Build a sample from an episode's final result, and its `Episode.transcript`."""
    sample = graded(result, problem, transcript["response"], transcript["tokens"], transcript["finish"])
    if not (messages := transcript.get("messages")):
        return sample
    counts = transcript["turns"], transcript["calls"], transcript["failed_calls"]
    prompt = messages[transcript["opening"] - 1]["content"]
    return replace(sample, prompt=prompt, played=Played(problem, messages, *counts))


class SampleLog:
    """The writer of a run's sample log."""

    def __init__(self, run_dir: Path) -> None:
        file = run_dir / SPEC_FILE
        self._run_dir, self._spec = run_dir, Spec(**json.loads(file.read_bytes())) if file.exists() else Spec()
        self._redactor = Redactor([*secret_values(self._spec.secrets).values(), *hub_token()])

    def add(self, step: int, split: str, drawn: Iterable[Group]) -> metrics.Row:
        """Log all the groups that a step or an evaluation drew, and return their metrics."""
        groups = _joined(group for group in drawn if group)
        if not groups:
            return {}
        file = path_of(self._run_dir, split, step)
        # A resumed trainer may evaluate its checkpoint again, and the first result stays.
        if self._spec.groups != 0 and not (split == EVAL and file.exists()):
            chosen = self._chosen(step, groups) if split == TRAIN else enumerate(sorted(groups, key=_identity))
            lines = (self._line(step, split, number, sample) for number, group in chosen for sample in group)
            try:
                file.parent.mkdir(exist_ok=True)
                write_atomically(file, lines, self._spec.mode)
            except OSError as problem:  # A full disk must not stop training.
                print(f"rlrun: the samples of step {step} were not saved: {problem}", file=sys.stderr)
        row = sample_metrics.of_training(groups) if split == TRAIN else sample_metrics.of_evaluation(groups)
        return {self._redactor.masked_in(name) if "/" in name else name: value for name, value in row.items()}

    def _chosen(self, step: int, groups: Sequence[Group]) -> list[tuple[int, Group]]:
        """Choose at random, as frameworks list first what ends first. As many again may be kept for their failures."""
        most = self._spec.groups or len(groups)
        order = random.Random(step).sample(range(len(groups)), len(groups))
        failed = [number for number in order[most:] if any(sample.failure for sample in groups[number])]
        return [(number, groups[number]) for number in sorted(order[:most] + failed[:most])]

    def _line(self, step: int, split: str, group: int, sample: Sample) -> bytes:
        fields = {
            "step": step,
            "split": split,
            "source": sample.source or UNNAMED[split],
            "group": group,
            "prompt": _text(sample.prompt),
            "response": _text(sample.response),
            "answer": sample.answer,
            "score": sample.score,
            "parts": dict(sample.parts),
            "tokens": sample.tokens,
            "finish": sample.finish,
            "failure": sample.failure,
        }
        fields |= {name: self._redactor.masked_in(fields[name]) for name in _USERS_FIELDS}
        if sample.played:
            fields |= {"turns": sample.played.turns, "messages": self._redactor.masked_in(sample.played.messages)}
        line = _encode(metrics.for_json(fields))
        for separator in "\x85\u2028\u2029":  # A reader's `splitlines` would break the line there.
            line = line.replace(separator, f"\\u{ord(separator):04x}")
        return line.encode(errors="replace") + b"\n"


def path_of(run_dir: Path, split: str, step: int) -> Path:
    return run_dir / FOLDER / f"{split}-{step:06d}.jsonl"


def logged_steps(run_dir: Path, split: str) -> list[int]:
    names = (re.fullmatch(rf"{split}-(\d{{6,}})\.jsonl", path.name) for path in run_dir.glob(f"{FOLDER}/*"))
    return sorted(int(name[1]) for name in names if name)


def drop_after(run_dir: Path, saved: int) -> None:
    """Remove the samples that a trainer will draw again, as it starts from the checkpoint of step `saved`."""
    is_scored = any(row["step"] == saved and "eval_reward" in row for row in metrics.read_rows(run_dir))
    for split, first in ((TRAIN, saved + 1), (EVAL, saved + 1 if saved and is_scored else saved)):
        for step in logged_steps(run_dir, split):
            if step >= first:
                path_of(run_dir, split, step).unlink(missing_ok=True)
    for partial in run_dir.glob(f"{FOLDER}/.*.jsonl.*"):
        partial.unlink(missing_ok=True)


def record(step: int, groups: Iterable[Group], split: str = TRAIN) -> None:
    """Log a whole step or evaluation of the run that holds this copy, before the trainer reports it."""
    run_dir = Path(os.path.abspath(__file__)).parents[2]
    step = int(step) or read_state(run_dir).from_step  # A trainer that only evaluates its checkpoint may count from 0.
    with harmless():
        if row := _log_of(run_dir).add(step, split, groups):
            metrics.append_row(run_dir, {"step": step, **row}, METRICS_FILE)


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    """Report any exception, and go on. A fork may shape its samples otherwise, and must train all the same."""
    try:
        yield
    except Exception as problem:
        print(f"rlrun: samples were not logged: {type(problem).__name__}: {problem}", file=sys.stderr)


_log_of = cache(SampleLog)
_parsed = lru_cache(maxsize=64)(json.loads)


def _joined(groups: Iterable[Group]) -> list[Group]:
    """Join the groups of a held-out row's copies, through which its set has more samples than the trainer draws."""
    joined: dict[object, list[Sample]] = {}
    for number, group in enumerate(groups):
        joined.setdefault(number if group[0].row is None else (group[0].source, group[0].row), []).extend(group)
    return list(joined.values())


def _identity(group: Group) -> tuple[str, str, str]:
    """Order held-out prompts, so that each has the same number in every evaluation."""
    first = group[0]
    return first.source, first.played.problem if first.played else _text(first.prompt), str(first.answer)


def _text(text: Text) -> str:
    return text if isinstance(text, str) else text()
