"""How long an attempt's steps and saves take, and what follows for its checkpoints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_SLACK = 1.25
"""Steps grow longer as responses do."""


@dataclass(frozen=True)
class Saving:
    """When a trainer saves without being asked, besides at its end."""

    every: int | None = None
    exit_every: int | None = None
    flag: str | None = None
    """What precedes `every` in its command, such as `--save-interval` or `trainer.save_freq=`."""

    def next_after(self, step: int, steps: int) -> int | None:
        multiples = [(step // every + 1) * every for every in (self.every, self.exit_every) if every]
        return min([*multiples, steps] if steps else multiples, default=None)

    def command_with(self, command: Sequence[str], interval: int) -> list[str]:
        words, flag = list(command), self.flag or ""
        if flag.endswith("="):
            return [f"{flag}{interval}" if word.startswith(flag) else word for word in words]
        words[words.index(flag) + 1] = str(interval)
        return words


class Pace:
    """Times an attempt's steps, from one's first report to the next's, and its saves, in seconds on any clock."""

    def __init__(self, now: float, from_step: int, reported: int) -> None:
        self._began = self._reported_at = now
        self._from_step = self._saved = from_step
        self._reported, self._durations, self._longest_save = reported, list[float](), 0.0
        self.step: int | None = None
        """The newest that this attempt has reported."""
        self.start_up = 0.0
        """Until its first report."""

    def observe(self, now: float, reported: int, saved: int) -> None:
        # Until a trainer first writes, its metrics may hold an earlier attempt's unsaved steps.
        if reported != self._reported and reported > max(self._from_step, self.step or 0):
            if self.step is None:
                self.start_up = now - self._began
            else:
                self._durations.append((now - self._reported_at) / (reported - self.step))
            self.step, self._reported_at = reported, now
        if saved > self._saved and saved == self.step:
            self._longest_save = max(self._longest_save, now - self._reported_at)
        self._reported, self._saved = reported, saved

    @property
    def step_seconds(self) -> float | None:
        return sum(self._durations) / len(self._durations) if self._durations else None

    def notice(self, now: float) -> float:
        """Estimate how long the trainer needs to end its step and save. A step takes at least its time so far."""
        if self.step is None:
            return 0.0
        return _SLACK * (max([now - self._reported_at, *self._durations]) + self._longest_save)

    def soonest(self, step: int) -> float:
        """Return the earliest time at which this step can be reported, or minus infinity if that is unknown."""
        if self.step is None or not self._durations or step <= self.step:
            return -math.inf
        # The first step may have compiled kernels.
        fastest = min(self._durations) / (2 if len(self._durations) == 1 else 1)
        return self._reported_at + (step - self.step) * fastest

    def interval_for(self, seconds: float, every: int, *, is_spent: bool) -> int:
        """Return a save interval that fits twice in `seconds`. It divides `every`, so those steps are still saved."""
        most = int((seconds - self.start_up) / 2 / self.step_seconds) if self.step_seconds else 1
        if is_spent:  # It got no further than this, whatever its steps took until then.
            most = min(most, (self.step or 0) - self._from_step)
        return next((n for n in range(min(most, every // 2), 1, -1) if every % n == 0), 1)
