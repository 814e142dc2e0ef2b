"""How often the reward has failed. Each process keeps a file of its own, so nodes need no lock between them."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .files import write_atomically

FAILURES_FOLDER = "reward_failures"
METRIC = "reward_failures"
OF_THE_ENV = "env_"
"""Precedes the kind of a failure that an episode's env had, and not a reward function."""
_WORDS = {"raised": "raised", "timed_out": "timed out", "not_a_number": "gave no finite number", "died": "died"}
_WORDS |= {OF_THE_ENV + kind: f"{words} in the env" for kind, words in _WORDS.items()}
_LOGGED = 5
_STOP_FILE = f"{FAILURES_FOLDER}/stop.txt"


@dataclass(frozen=True)
class Failures:
    """The counts of failed reward calls by kind, with one example."""

    counts: dict[str, int]
    example: str = ""

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def describe(self) -> str:
        kinds = ", ".join(f"{number:,} {_WORDS.get(kind, kind)}" for kind, number in self.counts.items())
        samples = "1 sample" if self.total == 1 else f"{self.total:,} samples"
        return f"The reward failed on {samples} ({kinds}). For example, it {self.example}"


def read_failures(run_dir: Path) -> Failures:
    """Sum the failures of all processes, nodes and attempts."""
    counts: Counter[str] = Counter()
    example = ""
    for path in sorted((run_dir / FAILURES_FOLDER).glob("[!.]*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.read_bytes())
            counts.update(saved["counts"])
            example = example or saved["example"]
    return Failures(dict(counts.most_common()), example)


def request_stop(run_dir: Path, why: str) -> None:
    """Ask the supervisor to stop. verl takes any exception for one failed rollout, and may draw others for ever."""
    with contextlib.suppress(OSError):
        (run_dir / FAILURES_FOLDER).mkdir(exist_ok=True)
        write_atomically(run_dir / _STOP_FILE, why)


def why_stop(run_dir: Path) -> str | None:
    try:
        return (run_dir / _STOP_FILE).read_bytes().decode(errors="replace")
    except OSError:
        return None


def forget_stop(run_dir: Path) -> None:
    (run_dir / _STOP_FILE).unlink(missing_ok=True)


class Tally:
    """One process's count of failed reward calls, which it keeps in a file of its own."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FAILURES_FOLDER / f"{uuid.uuid4().hex}.json"
        self._counts: Counter[str] = Counter()
        self._example = ""
        self._lock = threading.Lock()

    def add(self, kind: str, message: str) -> None:
        with self._lock:
            self._counts[kind] += 1
            self._example, number = self._example or message, self._counts[kind]
            if number <= _LOGGED or number.bit_count() == 1:
                print(f"rlrun: the reward {message} ({number:,} so far in this process)", file=sys.stderr, flush=True)
            try:
                self._path.parent.mkdir(exist_ok=True)
                write_atomically(self._path, json.dumps({"counts": self._counts, "example": self._example}))
            except OSError as problem:  # The next write holds this count too.
                print(f"rlrun: a reward's failure was not saved: {problem}", file=sys.stderr, flush=True)
