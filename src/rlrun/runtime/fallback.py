"""Falling back to an earlier checkpoint, where the newest is damaged or lacks the trainer's position in the data."""

from __future__ import annotations

import time
from pathlib import Path

from rlrun.runtime.checkpoints import DAMAGED
from rlrun.runtime.launch_spec import LaunchSpec


def has_position(run_dir: Path, spec: LaunchSpec, step: int) -> bool:
    return spec.retention is None or spec.retention.layout.has_position(run_dir, spec.marker, step)


def is_whole(run_dir: Path, spec: LaunchSpec) -> bool:
    """Return whether the marker's checkpoint is complete. With no other to fall back to, it is assumed to be."""
    whole = spec.retention.layout.whole(run_dir, spec.marker) if spec.retention else []
    return not whole or whole[-1].step == spec.marker.saved_step(run_dir)


def rewind(run_dir: Path, spec: LaunchSpec, first_save: int | None) -> str | None:
    """Point the marker at the newest checkpoint that the run can resume from, and return a notice for the user."""
    saved = spec.marker.saved_step(run_dir)
    if spec.retention is None or not saved:
        return None
    layout = spec.retention.layout
    layout.unshelter(run_dir, spec.marker)
    whole = [one.step for one in layout.whole(run_dir, spec.marker)]
    if whole and saved not in whole:
        earlier = max((step for step in whole if has_position(run_dir, spec, step)), default=whole[-1])
        for one in layout.found(run_dir, spec.marker):
            if one.step > earlier:  # SkyRL would refuse the folder. The weights in it may still be of use.
                one.path.rename(one.path.with_name(f"{DAMAGED}{one.path.name}-{int(time.time())}"))
        spec.marker.rewind(run_dir, earlier)
        return f"The checkpoint of step {saved} is damaged or gone, so the run resumes from step {earlier}."
    if has_position(run_dir, spec, saved):
        return None
    earlier = max((step for step in whole if has_position(run_dir, spec, step)), default=0)
    problem = f"The checkpoint of step {saved} lacks its place in the data"
    if not earlier and saved != first_save:  # A fork may keep it elsewhere, and its training must not be undone.
        return f"{problem}, as do all others, so the data starts again from its first row."
    spec.marker.rewind(run_dir, earlier)
    return f"{problem}, so the run resumes from step {earlier}."
