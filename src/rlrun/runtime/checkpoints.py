"""A run's checkpoints: finding them, telling the complete from the truncated, and pruning the old ones."""

from __future__ import annotations

import contextlib
import glob
import json
import math
import os
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rlrun.runtime import metrics
from rlrun.runtime.files import follow_umask, stamp
from rlrun.runtime.state import SaveMarker

DISCARDED, DAMAGED = ".discarded-", ".damaged-"
"""The prefixes of a checkpoint whose removal has begun, and of one that a run has fallen back from."""
_SHELTER = ".kept"
_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22
_LONGEST_HEADER = 100_000_000


class Checkpoint(NamedTuple):
    """One checkpoint's folder, and the step at which it was saved."""

    step: int
    path: Path
    number: int
    """What the trainer calls it, in its folder's name and in the marker."""


@dataclass(frozen=True)
class CheckpointLayout:
    """How a trainer stores checkpoints: in folders beside the marker, each named by the number that it then held."""

    prefix: str
    """What precedes the number, such as `global_step_`."""
    holding: Sequence[str]
    """Patterns that all match in a whole one: the file that is written last, and what the trainer's pruning removes."""
    optimizer: Sequence[str] = ()
    """Patterns for the names of files and folders that the weights can be loaded without."""
    pruned_by_rlrun: bool = False
    """Whether the supervisor removes old ones while the trainer runs. Otherwise it waits for the trainer to end."""
    data_position: str | None = None
    """A file of `torch.save` that the trainer writes after the marker, relative to it; `{}` is the marker's number."""

    def found(self, run_dir: Path, marker: SaveMarker) -> list[Checkpoint]:
        """List every checkpoint's folder, complete or not, oldest first."""
        folder = (run_dir / marker.file).parent
        numbers = self._numbered(folder)
        for path, number in self._numbered(folder / _SHELTER).items():  # A trainer may be removing the first name.
            numbers.pop(folder / path.name, None)
            numbers[path] = number
        return sorted(Checkpoint((n + marker.offset) // marker.units_per_step, path, n) for path, n in numbers.items())

    def whole(self, run_dir: Path, marker: SaveMarker) -> list[Checkpoint]:
        """List the loadable checkpoints, oldest first. One beyond the marker is unfinished, and may stay so."""
        saved = marker.saved_step(run_dir)
        return [one for one in self.found(run_dir, marker) if 0 < one.step <= saved and self.is_complete(one.path)]

    def is_complete(self, folder: Path) -> bool:
        def counterparts(path: Path) -> Iterator[Path]:
            yield from folder.parent.glob(f"{self.prefix}*/{glob.escape(str(path.relative_to(folder)))}")

        try:
            has_all = all(any(folder.glob(pattern)) for pattern in self.holding)
            files = filter(Path.is_file, folder.rglob("*"))
            return has_all and not any(is_truncated(file, counterparts(file)) for file in files)
        except PermissionError:  # Another user's, whose weights cannot be read from here.
            return True
        except OSError:
            return False

    def has_position(self, run_dir: Path, marker: SaveMarker, step: int) -> bool:
        """Return whether a trainer that resumes from this step would find its place in the data."""
        if self.data_position is None or step == 0:
            return True
        name = self.data_position.format(step * marker.units_per_step - marker.offset)
        return zipfile.is_zipfile((run_dir / marker.file).parent / name)  # An archive's index is written last.

    def shelter(self, run_dir: Path, marker: SaveMarker, wanted: Sequence[Checkpoint]) -> None:
        """Hard-link these checkpoints under a second name, which the trainer's own pruning does not know."""
        shelter = (run_dir / marker.file).parent / _SHELTER
        for one in wanted:
            first = shelter.parent / one.path.name
            if not (shelter / one.path.name).exists() and not first.is_symlink():
                partial = shelter / ".partial"
                shutil.rmtree(partial, ignore_errors=True)
                shutil.copytree(first, partial, symlinks=True, copy_function=os.link)
                partial.rename(shelter / one.path.name)

    def sheltered(self, run_dir: Path, marker: SaveMarker) -> list[Checkpoint]:
        return [one for one in self.found(run_dir, marker) if one.path.parent.name == _SHELTER]

    def unshelter(self, run_dir: Path, marker: SaveMarker) -> None:
        """Restore the sheltered checkpoints that the trainer has removed. No trainer may be running."""
        folder = (run_dir / marker.file).parent
        for path in self._numbered(folder / _SHELTER):
            if not self.is_complete(folder / path.name) and self.is_complete(path):
                shutil.rmtree(folder / path.name, ignore_errors=True)
                path.rename(folder / path.name)
        shutil.rmtree(folder / _SHELTER, ignore_errors=True)

    def _numbered(self, folder: Path) -> dict[Path, int]:
        try:
            names = os.listdir(folder)
        except OSError:
            return {}
        matches = (re.fullmatch(rf"{re.escape(self.prefix)}([0-9]+)", name) for name in names)
        return {folder / match[0]: int(match[1]) for match in matches if match}


def flush_to_disk(folder: Path) -> None:
    """Sync a folder's files. Call it before the rename that marks the folder as complete."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def discard(folder: Path) -> None:
    """Remove a checkpoint, renaming it first so that a kill leaves no partial one. A link is only unlinked."""
    if folder.is_symlink():
        folder.unlink()
        return
    if folder.parent.name == _SHELTER and (first := folder.parents[1] / folder.name).exists():
        discard(first)
    aside = folder.with_name(f"{DISCARDED}{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    folder.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


def is_truncated(path: Path, counterparts: Iterable[Path]) -> bool:
    """Return whether a file ends before its format says it does, as after a full disk or a node's crash.

    It is false for a format that cannot tell. `counterparts` are the same file in the run's other checkpoints.
    """
    if not path.name.endswith((".safetensors", ".pt", ".bin", ".distcp", ".json", ".metadata")):
        return False
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return any(map(os.path.getsize, counterparts))  # A rank may never have anything to write.
        if path.suffix == ".safetensors":
            return _lacks_tensors(file, size)
        if path.suffix == ".json":
            is_object = file.read(1) == b"{"
            file.seek(max(0, size - 64))
            return is_object and not file.read().rstrip().endswith(b"}")
        if file.read(len(_ZIP_START)) != _ZIP_START:
            return False
        file.seek(max(0, size - _ZIP_END_BYTES))  # torch.save writes an archive, whose index comes last.
        return file.read(len(_ZIP_END)) != _ZIP_END


@dataclass(frozen=True)
class Retention:
    """A run's rules for which checkpoints to keep."""

    layout: CheckpointLayout
    keep: int | None
    keep_every: int | None
    keep_best: bool = False
    finished: Sequence[int] = ()
    """The lengths at which the run was done before it was extended."""

    def results(self, run_dir: Path, whole: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Return the checkpoints that are kept however old they are: the best, and those of finished lengths."""
        best = best_of(run_dir, whole) if self.keep_best else None
        return [one for one in whole if one == best or one.step in self.finished]


def best_of(run_dir: Path, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the checkpoint with the highest held-out reward; of equals, the newest."""
    scores = {row["step"]: row.get("eval_reward") for row in metrics.read_rows(run_dir)}
    finite = {step: score for step, score in scores.items() if isinstance(score, int | float) and abs(score) < math.inf}
    scored = [(finite[one.step], one) for one in checkpoints if one.step in finite]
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
                if retention.keep:
                    self._shelter_results(retention)
            if saved > self._pruned_at and layout.pruned_by_rlrun:
                self._prune(retention, saved)

    def finish(self) -> None:
        if retention := self._retention:
            with contextlib.suppress(OSError):
                retention.layout.unshelter(self._run_dir, self._marker)
                if (saved := self._marker.saved_step(self._run_dir)) > self._first:
                    self._prune(retention, saved)
                    self._share_newest()

    def _shelter_results(self, retention: Retention) -> None:
        """Give one up only for a later and better one: a file that the trainer is rewriting may read as empty."""
        layout = retention.layout
        layout.shelter(self._run_dir, self._marker, retention.results(self._run_dir, self._whole))
        sheltered = layout.sheltered(self._run_dir, self._marker)
        if best := best_of(self._run_dir, sheltered):
            for one in sheltered:
                if one.step < best.step and one.step not in retention.finished:
                    shutil.rmtree(one.path)

    def _share_newest(self) -> None:
        if self._whole and self._whole[-1].step > self._first:
            follow_umask(self._whole[-1].path)

    def _prune(self, retention: Retention, saved: int) -> None:
        layout, keep = retention.layout, retention.keep
        if layout.has_position(self._run_dir, self._marker, saved):
            self._pruned_at = saved
        elif keep:
            keep += 1  # The run may yet have to go back to the one before.
        for leftover in list((self._run_dir / self._marker.file).parent.glob(f"{DISCARDED}*")):
            shutil.rmtree(leftover, ignore_errors=True)
        whole = layout.whole(self._run_dir, self._marker)
        spared = [*retention.results(self._run_dir, whole), *layout.sheltered(self._run_dir, self._marker)]
        old = surplus(whole, keep, retention.keep_every, spared)
        self._whole = [one for one in whole if one not in old]
        for one in old:
            with contextlib.suppress(OSError):
                discard(one.path)


def _lacks_tensors(file: BinaryIO, size: int) -> bool:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _LONGEST_HEADER:
        return False
    try:
        tensors = json.loads(file.read(header_bytes))
        end = max((tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return True
    return bool(size < 8 + header_bytes + end)
