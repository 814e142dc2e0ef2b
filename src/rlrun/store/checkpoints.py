"""A stored run's checkpoints, and the one that `RUN[@STEP]` names."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rlrun import backends
from rlrun.findings import RlrunError, error
from rlrun.runtime.checkpoints import Checkpoint
from rlrun.runtime.retention import best_of
from rlrun.store.folder import Record, RunFolder

_LISTED = 8

Step = int | Literal["best"] | None
"""None is the newest."""


def whole_checkpoints(folder: RunFolder, record: Record) -> list[Checkpoint]:
    """Oldest first. There are none where the backend does not say how its checkpoints lie."""
    layout = backends.get(record.run.backend.name).checkpoint_layout(record.run)
    return layout.whole(folder.path, record.marker) if layout else []


def split_reference(reference: str) -> tuple[str, Step]:
    """A run's name or folder may hold an `@` too."""
    match = re.fullmatch(r"(.+)@(?:best|([0-9]{1,18}))", reference, re.DOTALL)
    if match is None or os.path.exists(reference):
        return reference, None
    return match[1], int(match[2]) if match[2] else "best"


def choose_checkpoint(folder: RunFolder, record: Record, step: Step, key: str | None = None) -> Checkpoint:
    """The newest, if no step is given. `key` is the one that named the run."""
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
        nearest = min(whole, key=lambda one: abs(one.step - int(step or 0)))
        message = f"{name} has no whole checkpoint at step {step}, only at {listed_steps(whole)}."
        reference = name if folder.path == Path(record.run.run.root, name) else folder.path
        fix = shlex.quote(f"{reference}@{nearest.step}")
        message += f" Use {key}={fix}." if key else f" Use {fix}."
    raise RlrunError(error("missing-checkpoint", message, *filter(None, [key])))


def listed_steps(checkpoints: Sequence[Checkpoint]) -> str:
    listed = ", ".join(str(one.step) for one in checkpoints[-_LISTED:])
    return f"..., {listed}" if len(checkpoints) > _LISTED else listed
