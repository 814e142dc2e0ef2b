"""`launch.json`: how a frozen run is started and restarted."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rlrun.runtime.base_model import Pin
from rlrun.runtime.checkpoints import CheckpointLayout, Retention
from rlrun.runtime.feed import Feed
from rlrun.runtime.pace import Saving
from rlrun.runtime.state import SaveMarker

LAUNCH_SPEC_FILE = "launch.json"
SCRIPT_FILE = "run.sh"
FIRST_NODE = "<first-node>"
"""Stands in torchrun's arguments for an address that is known only once the job has its nodes."""

Starts = Literal["alone", "torchrun", "ray"]
"""The command is one process; or torchrun, once on each node; or the driver of a Ray cluster."""


@dataclass(frozen=True)
class LaunchSpec:
    """Everything that the supervisor and the nodes know of a run."""

    steps: int
    """0 if only the trainer knows the length; its clean exit is then the end."""
    marker: SaveMarker
    launcher: str
    starts: Starts
    nodes: int
    gpus_per_node: int
    saves_on_sigterm: bool
    retries: int
    startup_seconds: int
    save_margin_seconds: int | None
    interface: str | None
    ray_start: Sequence[str]
    srun: Sequence[str]
    container: Sequence[str]
    """What precedes a command that is to run in the container."""
    variables: Sequence[str]
    """The names of those that the run sets."""
    secrets: Sequence[str]
    companion: Sequence[str]
    feeds: Sequence[Feed] = ()
    """Where the trainer reports its metrics, unless it writes `metrics.jsonl` itself."""
    checkout: str | None = None
    """The framework's source tree, whose state each attempt records."""
    retention: Retention | None = None
    """None where the layout of the trainer's checkpoints is not known."""
    saving: Saving = field(default_factory=Saving)
    pins: Sequence[Pin] = ()
    closing_evaluation: Sequence[str] | None = None
    """What, added to the command, evaluates the last checkpoint and trains nothing."""


def read_launch_spec(run_dir: Path) -> LaunchSpec:
    saved = json.loads((run_dir / LAUNCH_SPEC_FILE).read_bytes())
    saved["marker"] = SaveMarker(**saved["marker"])
    saved["feeds"] = [Feed(**feed) for feed in saved["feeds"]]
    if retention := saved["retention"]:
        saved["retention"] = Retention(**{**retention, "layout": CheckpointLayout(**retention["layout"])})
    saved["saving"] = Saving(**saved["saving"])
    saved["pins"] = [Pin(**pin) for pin in saved["pins"]]
    return LaunchSpec(**saved)
