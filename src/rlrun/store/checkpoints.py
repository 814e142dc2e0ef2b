"""A stored run's checkpoints: the one that `RUN[@STEP]` names, and the one that a branch starts from."""

from __future__ import annotations

import errno
import fnmatch
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rlrun import backends
from rlrun.backends.weights import Converter, Export, WeightsKey
from rlrun.config.overrides import assignment
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, error
from rlrun.runtime.checkpoints import Checkpoint, CheckpointLayout, best_of
from rlrun.runtime.files import copy_file
from rlrun.runtime.inheritance import CHECKPOINTS, MODEL
from rlrun.store import base_model
from rlrun.store.folder import Record, RunFolder
from rlrun.store.layout import RECORD_FILE

_LISTED = 8

Step = int | Literal["best"] | None
"""None is the newest."""


def whole_checkpoints(folder: RunFolder, record: Record) -> list[Checkpoint]:
    """List a run's complete checkpoints, oldest first; none if the backend does not give their layout."""
    layout = backends.get(record.run.backend.name).checkpoint_layout(record.run)
    return layout.whole(folder.path, record.marker) if layout else []


def split_reference(reference: str) -> tuple[str, Step]:
    """Split `RUN[@STEP]` into its parts. A run's name or folder may hold an `@` too."""
    match = re.fullmatch(r"(.+)@(?:best|([0-9]{1,18}))", reference, re.DOTALL)
    if match is None or os.path.exists(reference):
        return reference, None
    return match[1], int(match[2]) if match[2] else "best"


def choose_checkpoint(folder: RunFolder, record: Record, step: Step, key: str | None = None) -> Checkpoint:
    """Return the checkpoint of `step`, or the newest if that is None. `key` is the one that named the run."""
    name, backend = folder.path.name, backends.get(record.run.backend.name)
    whole = whole_checkpoints(folder, record)
    if step == "best" and (best := best_of(folder.path, whole)):
        return best
    if matches := [one for one in whole if step in (None, one.step)]:
        return matches[-1]
    if backend.checkpoint_layout(record.run) is None:
        message = f"rlrun does not know how {backend.title} lays out the checkpoints of {name}."
    elif record.run.evaluates_only:
        message = f"{name} only evaluated, so it has no checkpoint."
    elif not whole and record.marker.saved_step(folder.path):
        message = f"The checkpoints of {name} have been removed."
    elif not whole:
        message = f"{name} has saved no checkpoint yet."
    elif isinstance(step, str):
        message = f"No checkpoint of {name} has been evaluated. It has those of steps {listed_steps(whole)}."
    else:
        message = f"{name} has no whole checkpoint at step {step}, only at {listed_steps(whole)}."
        reference = name if folder.path == Path(record.run.run.root, name) else folder.path
        nearest = f"{reference}@{min(whole, key=lambda one: abs(one.step - int(step or 0))).step}"
        if key:
            raise RlrunError(error("missing-checkpoint", message, key, fix=[assignment(key, nearest)]))
        message += f" Use {shlex.quote(nearest)}."
    raise RlrunError(error("missing-checkpoint", message, *filter(None, [key])))


def listed_steps(checkpoints: Sequence[Checkpoint]) -> str:
    listed = ", ".join(str(one.step) for one in checkpoints[-_LISTED:])
    return f"..., {listed}" if len(checkpoints) > _LISTED else listed


@dataclass(frozen=True)
class Source:
    """One whole checkpoint, with what is needed to read it."""

    run_dir: Path
    run: Run
    """As its backend saw it."""
    layout: CheckpointLayout
    checkpoint: Checkpoint
    record: Record

    @classmethod
    def of(cls, folder: RunFolder, step: Step, key: str | None = None) -> Source:
        """Load the checkpoint of `step`, or the newest if that is None. `key` is the one that named the run."""
        record = folder.read()
        checkpoint = choose_checkpoint(folder, record, step, key)
        layout = backends.get(record.run.backend.name).checkpoint_layout(record.run)
        assert layout is not None
        run = as_trained(record.run, read_parent(folder.path), folder.path)
        return cls(folder.path, run, layout, checkpoint, record)

    def converter(self, target: Path, *, copy: Path | None = None, merge_lora: bool = True) -> Converter:
        """Return the converter that exports the checkpoint to `target`. `copy` is read in place of the checkpoint."""
        export = Export(self.run_dir, copy or self.checkpoint.path, target, merge_lora)
        # Adapters alone name their base as the user did.
        run = base_model.pinned(self.run, self.record.pins) if merge_lora else self.run
        converter = backends.get(run.backend.name).converter(run, export)
        if isinstance(converter, Finding):
            raise RlrunError(converter)
        if run.model.path and any(word.endswith(run.model.path) for word in converter.args):
            advice = "Put the earlier ones back, or give `rlrun export` a copy of them as model.path=FOLDER."
            problems = [*base_model.check(self.run, self.record, advice)]
            if merge_lora:
                problems += base_model.missing_revisions(self.run, self.record.pins)
            if problems := [problem for problem in problems if problem.keys == ("model.path",)]:
                raise RlrunError(*problems)
        return converter

    def copy_into(self, folder: Path, *, with_optimizer: bool, only_links: bool = False) -> Path:
        """Fill a new folder with the checkpoint and a marker that names it, out of pruning's reach. Raises OSError."""
        checkpoint, copy = self.checkpoint, folder / self.checkpoint.path.name
        try:
            left_out = () if with_optimizer else self.layout.optimizer
            _mirror(checkpoint.path, copy, left_out, os.link if only_links else _link_or_copy)
            # A live run may have begun to prune it, and so hidden files from the copy.
            if not self.layout.is_complete(checkpoint.path):
                raise FileNotFoundError(errno.ENOENT, "it has been removed")
            (folder / Path(self.record.marker.file).name).write_text(str(checkpoint.number))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return copy

    def has_its_interpreter(self) -> bool:
        """Return whether the install that trained it is on this machine. An image is taken to hold what it held."""
        backend = self.run.backend
        if backend.container:
            return not os.path.isabs(backend.container) or os.path.exists(backend.container)
        has_python = backend.python is None or shutil.which(backend.python) is not None
        return has_python and (backend.checkout is None or os.path.isdir(backend.checkout))


@dataclass(frozen=True)
class Parent:
    """The run and the step that a branch starts from."""

    id: str
    """With the `.oldN` of a folder that --fresh set aside."""
    step: int
    name: str
    dir: str
    """Where it lay when the branch was planned."""
    key: WeightsKey
    """The format in which the branch takes its weights."""
    training: str | None = None
    """Which training of that id gave them: see `Record.training`."""

    @property
    def reference(self) -> str:
        return f"{self.id}@{self.step}"

    def weights(self, run_dir: Path) -> Path:
        """Return the path of the branch's own copy of the weights."""
        return run_dir / (MODEL if self.key == "model.path" else CHECKPOINTS)


def read_parent(run_dir: Path) -> Parent | None:
    """Return a run's parent, or None if it is not a branch or its record cannot be read."""
    try:
        saved = json.loads((run_dir / RECORD_FILE).read_bytes())["parent"]
        return Parent(saved["id"], saved["step"], saved["name"], saved["dir"], saved["key"], saved["training"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def as_trained(run: Run, parent: Parent | None, run_dir: Path) -> Run:
    """Return the run as its backend sees it: a branch is a new run whose model is its copy of the parent's weights."""
    run = run.with_sets_merged().with_episodes_merged()
    if parent is None:
        return run
    weights = str(parent.weights(run_dir))
    changes: dict[str, Any] = {"from_scratch": False, "megatron_checkpoint": None}
    changes[parent.key.removeprefix("model.")] = weights
    return run.model_copy(update={"model": run.model.model_copy(update=changes)})


def _mirror(source: Path, target: Path, left_out: Sequence[str], place: Callable[[Path, Path], None]) -> None:
    # Not `copytree`: the copies of a write-protected run's folders could not be removed again.
    target.mkdir(parents=True)
    for path in source.iterdir():
        if any(fnmatch.fnmatch(path.name, pattern) for pattern in left_out):
            continue
        if path.is_dir():
            _mirror(path, target / path.name, left_out, place)
        else:
            place(path.resolve(), target / path.name)


def _link_or_copy(source: Path, target: Path) -> None:
    # A whole checkpoint is never written again, so a hard link is as good as a copy.
    try:
        os.link(source, target)
    except OSError:  # Another file system, or another user's file.
        copy_file(source, target)
