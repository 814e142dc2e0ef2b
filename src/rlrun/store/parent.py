"""The run that a branch starts from."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlrun.backends.weights import WeightsKey
from rlrun.config.schema import Run
from rlrun.runtime.inheritance import CHECKPOINTS, MODEL
from rlrun.store.layout import RECORD_FILE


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
    if parent is None:
        return run
    weights = str(parent.weights(run_dir))
    changes: dict[str, Any] = {"from_scratch": False, "megatron_checkpoint": None}
    changes[parent.key.removeprefix("model.")] = weights
    return run.model_copy(update={"model": run.model.model_copy(update=changes)})
