"""Which of a run's checkpoints stay, and the removal of the others while it trains."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.runtime import metrics
from rlrun.runtime.checkpoints import Checkpoint, CheckpointLayout, discard
from rlrun.runtime.files import follow_umask, stamp
from rlrun.runtime.state import SaveMarker


@dataclass(frozen=True)
class Retention:
    """A run's rules for which checkpoints to keep."""

    layout: CheckpointLayout
    keep: int | None
    keep_every: int | None
    keep_best: bool = False
    finished: Sequence[int] = ()
    """The lengths at which the run was done before it was extended."""

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> Retention | None:
        return cls(**{**saved, "layout": CheckpointLayout(**saved["layout"])}) if saved else None

    def results(self, run_dir: Path, whole: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Return the checkpoints that are kept however old they are: the best, and those of finished lengths."""
        best = best_of(run_dir, whole) if self.keep_best else None
        return [one for one in whole if one == best or one.step in self.finished]


def best_of(run_dir: Path, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the checkpoint with the highest held-out reward; of equals, the newest."""
    scores = {row["step"]: row.get("eval_reward") for row in metrics.read_rows(run_dir)}
    scored = [(scores[one.step], one) for one in checkpoints if isinstance(scores.get(one.step), int | float)]
    return max(scored)[1] if scored else None


def surplus(
    whole: Sequence[Checkpoint], keep: int | None, keep_every: int | None, spared: Collection[Checkpoint] = ()
) -> list[Checkpoint]:
    """Return the checkpoints that are neither among the newest `keep`, nor at a multiple of `keep_every`."""
    older = whole[:-keep] if keep else []
    return [one for one in older if one not in spared and not (keep_every and one.step % keep_every == 0)]


class Pruner:
    """Removes old checkpoints in one attempt. Call `poll` before and while the trainer runs, and `finish` after."""

    def __init__(self, run_dir: Path, marker: SaveMarker, retention: Retention | None) -> None:
        self._run_dir, self._marker = run_dir, marker
        self._retention = retention
        self._first = self._pruned_at = marker.saved_step(run_dir)
        self._whole, self._seen = list[Checkpoint](), (-1, "")

    def poll(self) -> None:
        if (retention := self._retention) is None:
            return
        layout, saved = retention.layout, self._marker.saved_step(self._run_dir)
        now = saved, stamp(self._run_dir / metrics.METRICS_FILE) or ""
        with contextlib.suppress(OSError):
            if now != self._seen:
                if saved != self._seen[0] or (saved and saved not in (one.step for one in self._whole)):
                    self._whole = layout.whole(self._run_dir, self._marker)
                    self._share_newest()
                self._seen = now
                results = retention.results(self._run_dir, self._whole) if retention.keep else []
                layout.shelter(self._run_dir, self._marker, results)
            if saved > self._pruned_at and layout.pruned_by_rlrun:
                self._prune(retention, saved)

    def finish(self) -> None:
        if retention := self._retention:
            with contextlib.suppress(OSError):
                retention.layout.unshelter(self._run_dir, self._marker)
                if (saved := self._marker.saved_step(self._run_dir)) > self._first:
                    self._prune(retention, saved)
                    self._share_newest()

    def _share_newest(self) -> None:
        if self._whole and self._whole[-1].step > self._first:
            follow_umask(self._whole[-1].path)

    def _prune(self, retention: Retention, saved: int) -> None:
        layout, keep = retention.layout, retention.keep
        if layout.has_position(self._run_dir, self._marker, saved):
            self._pruned_at = saved
        elif keep:
            keep += 1  # The run may yet have to go back to the one before.
        for leftover in layout.leftovers(self._run_dir, self._marker):
            shutil.rmtree(leftover, ignore_errors=True)
        whole = layout.whole(self._run_dir, self._marker)
        old = surplus(whole, keep, retention.keep_every, retention.results(self._run_dir, whole))
        self._whole = [one for one in whole if one not in old]
        for one in old:
            with contextlib.suppress(OSError):
                discard(one.path)
