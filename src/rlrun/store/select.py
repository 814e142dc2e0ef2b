"""Resolving the names that a user gives for runs to their folders."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rlrun.findings import RlrunError, did_you_mean, error
from rlrun.store.folder import Record, RunFolder, find_runs
from rlrun.store.layout import RECORD_FILE, is_set_aside
from rlrun.store.sweeps import SweepTag, sweeps_of

_LISTED = 8


class Selection(NamedTuple):
    """The runs that some references stand for."""

    folders: list[RunFolder]
    named: frozenset[RunFolder] = frozenset()
    """Those that were named by themselves, and not only through a sweep or a folder of runs."""


def select_runs(references: Sequence[str], root: Callable[[], Path]) -> Selection:
    """Resolve references: a folder, a `run.json`, a run's name, an id prefix, or a sweep. With none, select all."""
    if not references:
        return Selection(find_runs(root()))
    found = list(map(_Index(root).resolve, references))
    folders = dict.fromkeys(folder for one in found for folder in one.folders)
    return Selection(list(folders), frozenset(folder for one in found for folder in one.named))


def select_run(reference: str, root: Callable[[], Path]) -> RunFolder:
    first, *others = select_runs([reference], root).folders
    if others:
        raise _ambiguous(reference, [folder.path.name for folder in (first, *others)])
    return first


class _Index:
    """The runs and sweeps under a root, read only when a reference needs them."""

    def __init__(self, root: Callable[[], Path]) -> None:
        self._root = root

    def resolve(self, reference: str) -> Selection:
        path = Path(reference).absolute()
        if reference and os.path.isfile(path) and path.name == RECORD_FILE:
            return _named(RunFolder(path.parent))
        if reference and os.path.isfile(path / RECORD_FILE):
            return _named(RunFolder(path))
        inside = find_runs(path) if reference and os.path.isdir(path) else []
        if inside:
            return Selection(inside)
        if exact := [folder for folder in self._folders if folder.path.name == reference]:
            return _named(*exact)
        if members := self._sweep(reference):
            return Selection(members)
        return _named(self._run(reference))

    def _run(self, reference: str) -> RunFolder:
        named = [folder for folder, record in self._records.items() if record.name == reference]
        matches = named or [folder for folder in self._current if reference and folder.path.name.startswith(reference)]
        # A folder that was renamed is still listed under its id.
        if reference and not matches:
            matches = [folder for folder, record in self._records.items() if record.id.startswith(reference)]
        if len(matches) > 1:
            raise _ambiguous(reference, [folder.path.name for folder in matches])
        if not matches:
            known = [record.name for record in self._records.values()]
            known += (word for sweep in self._sweeps for word in (sweep.name, sweep.id))
            hint = did_you_mean(reference, known) or " `rlrun status` lists them."
            message = f"{reference or repr('')} is no run folder, and no run or sweep in {self._root()}.{hint}"
            raise RlrunError(error("unknown-run", message))
        return matches[0]

    def _sweep(self, reference: str) -> list[RunFolder]:
        found = {tag.id: frozenset(runs) for tag, runs in self._sweeps.items() if reference in (tag.id, tag.name)}
        # A name means the widest grid that was run under it.
        widest = {runs: sweep for sweep, runs in found.items() if not any(runs < other for other in found.values())}
        if len(widest) > 1:
            raise _ambiguous(reference, list(widest.values()))
        return [folder for runs in widest for folder in self._current if folder in runs]

    @cached_property
    def _folders(self) -> list[RunFolder]:
        return find_runs(self._root())

    @cached_property
    def _current(self) -> list[RunFolder]:
        """List the folders that --fresh has not set aside. The others are found only by their own names."""
        return [folder for folder in self._folders if not is_set_aside(folder.path)]

    @cached_property
    def _records(self) -> dict[RunFolder, Record]:
        records = {}
        for folder in self._current:
            with contextlib.suppress(RlrunError):
                records[folder] = folder.read()
        return records

    @cached_property
    def _sweeps(self) -> dict[SweepTag, list[RunFolder]]:
        members = defaultdict(list)
        for folder in self._current:
            for sweep in sweeps_of(folder.path):
                members[sweep].append(folder)
        return members


def _named(*folders: RunFolder) -> Selection:
    return Selection(list(folders), frozenset(folders))


def _ambiguous(reference: str, choices: Sequence[str]) -> RlrunError:
    more = f" and {len(choices) - _LISTED:,} more" if len(choices) > _LISTED else ""
    message = f"{reference} could be any of {', '.join(choices[:_LISTED])}{more}. Give one of those."
    return RlrunError(error("ambiguous-run", message))
