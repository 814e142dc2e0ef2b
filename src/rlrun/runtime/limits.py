"""What ends a run early on purpose: a stop rule, the end of a halving's round, or its sweep's budget."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rlrun.runtime import metrics, stop_rules
from rlrun.runtime.duration import HOUR
from rlrun.runtime.files import stamp, write_atomically
from rlrun.runtime.state import Stopper, read_state, seconds_held

LIMITS_FILE = "limits.json"
SCORE = "eval_reward"
"""What a halving ranks by."""
_SECONDS_TO_READ_A_RUN = 0.005


class Stop(NamedTuple):
    """What stops a run, and why."""

    by: Stopper
    reason: str


WAITING = Stop("round", "it waits for its halving's next round")


@dataclass(frozen=True)
class Halving:
    """The rounds of a successive halving, and its settings."""

    factor: int
    rounds: Sequence[int]
    """The step at which each ends. The last is the runs' length."""
    settings: Sequence[Sequence[str]]
    """Each one's run folders."""

    def kept(self, settings: int) -> int:
        return -(-settings // self.factor)

    @property
    def sizes(self) -> list[int]:
        """The number of settings in each round."""
        return [-(-len(self.settings) // self.factor**number) for number in range(len(self.rounds))]

    def steps_after(self, saved: int) -> float:
        """Return the steps that a run which has got this far will train yet, on average."""
        spans = zip(self.sizes, [0, *self.rounds], self.rounds, strict=False)
        left = [(size, end - max(start, saved)) for size, start, end in spans if end > saved]
        return sum(size * steps for size, steps in left) / left[0][0] if left else 0.0


@dataclass(frozen=True)
class SweepLimits:
    """A file in `ROOT/.sweeps`: what a sweep's runs share."""

    file: str
    gpus: Mapping[str, int]
    """By run folder."""
    gpu_hours: float | None = None
    halving: Halving | None = None

    @classmethod
    def read(cls, file: str | None) -> SweepLimits | None:
        try:
            saved = json.loads(Path(file or "").read_bytes())
            halving = saved["halving"] and Halving(**saved["halving"])
            return cls(saved["file"], saved["gpus"], saved["gpu_hours"], halving)
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self) -> None:
        write_atomically(Path(self.file), json.dumps(asdict(self)) + "\n")

    @cached_property
    def spent(self) -> float:
        """The GPU-hours of all attempts of all the runs, when this was first asked."""
        held = ((Path(folder), gpus) for folder, gpus in self.gpus.items() if gpus)
        return sum(gpus * (seconds_held(folder, read_state(folder)) or 0) for folder, gpus in held) / HOUR

    @property
    def is_spent(self) -> bool:
        return self.gpu_hours is not None and self.spent >= self.gpu_hours


@dataclass(frozen=True)
class Limits:
    """`limits.json`: one run's limits. Each launch writes it anew, and none is a part of the run's id."""

    rules: Sequence[str] = ()
    until: int | None = None
    """The step at which its round ends."""
    sweep: str | None = None
    """The file of its `SweepLimits`."""

    @classmethod
    def read(cls, run_dir: Path) -> Limits:
        try:
            saved = json.loads((run_dir / LIMITS_FILE).read_bytes())
            return cls(tuple(saved["rules"]), saved["until"], saved["sweep"])
        except (OSError, ValueError, LookupError, TypeError):
            return cls()

    def write(self, run_dir: Path) -> None:
        if self == Limits():
            (run_dir / LIMITS_FILE).unlink(missing_ok=True)
        else:
            write_atomically(run_dir / LIMITS_FILE, json.dumps(asdict(self)) + "\n")

    def lifted(self, run_dir: Path) -> Limits:
        """Return what holds once a user goes on with a stopped run: the rules that it has not met."""
        rows = metrics.read_rows(run_dir)
        return Limits(tuple(rule for rule in self.rules if not stop_rules.why_met([rule], rows)))

    def rule_met(self, run_dir: Path, since: int = 0) -> Stop | None:
        reason = stop_rules.why_met(self.rules, metrics.read_rows(run_dir), since) if self.rules else None
        return Stop("rule", reason) if reason else None


def has_ended_round(run_dir: Path, saved: int, until: int) -> bool:
    """Tell whether a run has a checkpoint and a score for its round. If a kill lost the score, the next one will do."""
    if not until <= saved < 2 * until:
        return saved >= until
    return any(row["step"] >= until and SCORE in row for row in metrics.read_rows(run_dir))


class Budget:
    """Watches a sweep's spending from one of its runs. A later launch may change the budget, or the sweep."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._due = run_dir, 0.0
        self._seen: tuple[str | None, str | None] = None, None

    def stop(self) -> Stop | None:
        if not (file := Limits.read(self._run_dir).sweep):
            return None
        seen, self._seen = self._seen, (file, stamp(Path(file)))
        if seen == self._seen and time.monotonic() < self._due:
            return None
        sweep = SweepLimits.read(file)
        if sweep is None or sweep.gpu_hours is None:
            self._due = time.monotonic() + HOUR if sweep else 0
            return None
        if sweep.is_spent:
            return Stop("budget", f"its sweep has spent sweep.gpu_hours={sweep.gpu_hours:g}")
        # It cannot run out sooner than if every run trained at once.
        soonest = (sweep.gpu_hours - sweep.spent) * HOUR / max(sum(sweep.gpus.values()), 1)
        self._due = time.monotonic() + max(soonest, _SECONDS_TO_READ_A_RUN * len(sweep.gpus))
        return None
