"""Finding the checkpoint that a run can go on from, after a kill or a full disk."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from rlrun.runtime.checkpoints import DAMAGED
from rlrun.runtime.launch_spec import LaunchSpec


def mend_marker(run_dir: Path, spec: LaunchSpec) -> None:
    """Fill in a marker that a trainer emptied in order to write it. No trainer may be running."""
    with contextlib.suppress(OSError):
        if spec.retention and not (run_dir / spec.marker.file).stat().st_size:
            layout = spec.retention.layout
            steps = [one.step for one in layout.found(run_dir, spec.marker) if layout.is_complete(one.path)]
            spec.marker.rewind(run_dir, max(steps, default=0))


def has_position(run_dir: Path, spec: LaunchSpec, step: int) -> bool:
    return spec.retention is None or spec.retention.layout.has_position(run_dir, spec.marker, step)


def newest_is_whole(run_dir: Path, spec: LaunchSpec) -> bool:
    """Return whether the marker's checkpoint is complete. With no other to fall back to, it is assumed to be."""
    whole = spec.retention.layout.whole(run_dir, spec.marker) if spec.retention else []
    return not whole or whole[-1].step == spec.marker.saved_step(run_dir)


def fall_back(run_dir: Path, spec: LaunchSpec, first_save: int | None) -> str | None:
    """Rewind the marker if its checkpoint is damaged or lacks its position in the data, and return a notice."""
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
