"""Where a run's checkpoints lie, which of them are whole, and how one is removed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.runtime.state import SaveMarker

_DISCARDED = ".discarded-"


class Checkpoint(NamedTuple):
    step: int
    path: Path
    number: int
    """What the trainer calls it, in its folder's name and in the marker."""


@dataclass(frozen=True)
class CheckpointLayout:
    """Each checkpoint is a folder beside the marker, named by the number that the marker held when it was saved."""

    prefix: str
    """What precedes the number, such as `global_step_`."""
    holding: Sequence[str]
    """Patterns that all match in a whole one: the file that is written last, and what the trainer's pruning removes."""
    optimizer: Sequence[str] = ()
    """Patterns for the names of files and folders that the weights can be loaded without."""
    pruned_by_rlrun: bool = False
    """For a trainer that keeps them all: the supervisor then applies `run.keep_checkpoints` and `run.keep_every`."""
    data_position: str | None = None
    """A file of `torch.save` that the trainer writes after the marker, relative to it; `{}` is the marker's number."""

    def found(self, run_dir: Path, marker: SaveMarker) -> list[Checkpoint]:
        """Every checkpoint's folder, whole or not, oldest first."""
        folder = (run_dir / marker.file).parent
        try:
            names = os.listdir(folder)
        except OSError:
            return []
        matches = (re.fullmatch(rf"{re.escape(self.prefix)}([0-9]+)", name) for name in names)
        numbers = {folder / match[0]: int(match[1]) for match in matches if match}
        return sorted(Checkpoint((n + marker.offset) // marker.units_per_step, path, n) for path, n in numbers.items())

    def whole(self, run_dir: Path, marker: SaveMarker) -> list[Checkpoint]:
        """Those that can be loaded, oldest first. One beyond the marker is still being written, or never will be."""
        saved = marker.saved_step(run_dir)
        return [one for one in self.found(run_dir, marker) if 0 < one.step <= saved and self.is_complete(one.path)]

    def is_complete(self, folder: Path) -> bool:
        return all(any(folder.glob(pattern)) for pattern in self.holding)

    def has_position(self, run_dir: Path, marker: SaveMarker, step: int) -> bool:
        """Whether a trainer that resumes from this step would find its place in the data."""
        if self.data_position is None or step == 0:
            return True
        name = self.data_position.format(step * marker.units_per_step - marker.offset)
        return zipfile.is_zipfile((run_dir / marker.file).parent / name)  # An archive's index is written last.

    def prune(self, run_dir: Path, marker: SaveMarker, keep: int | None, keep_every: int | None) -> None:
        """Leave the newest `keep` whole checkpoints, and those at multiples of `keep_every`."""
        for leftover in (run_dir / marker.file).parent.glob(f"{_DISCARDED}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for old in surplus(self.whole(run_dir, marker), keep, keep_every):
            with contextlib.suppress(OSError):
                discard(old.path)


@dataclass(frozen=True)
class Retention:
    """Which checkpoints stay, where it falls to the supervisor to remove the others."""

    layout: CheckpointLayout
    keep: int | None
    keep_every: int | None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> Retention | None:
        return cls(CheckpointLayout(**saved["layout"]), saved["keep"], saved["keep_every"]) if saved else None


class Pruner:
    def __init__(self, run_dir: Path, marker: SaveMarker, retention: Retention | None) -> None:
        self._run_dir, self._marker, self._retention, self._pruned_at = run_dir, marker, retention, 0

    def poll(self) -> None:
        """Prune, if there is a new checkpoint."""
        if (retention := self._retention) and (saved := self._marker.saved_step(self._run_dir)) > self._pruned_at:
            keep = retention.keep
            if retention.layout.has_position(self._run_dir, self._marker, saved):
                self._pruned_at = saved
            elif keep:
                keep += 1  # The run may yet have to go back to the one before.
            with contextlib.suppress(OSError):
                retention.layout.prune(self._run_dir, self._marker, keep, retention.keep_every)


def surplus(whole: Sequence[Checkpoint], keep: int | None, keep_every: int | None) -> list[Checkpoint]:
    """Those that are neither among the newest `keep`, nor at a multiple of `keep_every`."""
    return [one for one in whole[:-keep] if not (keep_every and one.step % keep_every == 0)] if keep else []


def flush_to_disk(folder: Path) -> None:
    """Before it is given the name that says that it is whole."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def discard(folder: Path) -> None:
    """Renamed first, so that a kill leaves no part of it under a checkpoint's name. A link is only unlinked."""
    if folder.is_symlink():
        folder.unlink()
        return
    aside = folder.with_name(f"{_DISCARDED}{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    folder.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)
