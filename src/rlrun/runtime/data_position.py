"""For a trainer that writes its place in the data after its checkpoint's marker, and may be killed in between."""

from __future__ import annotations

from pathlib import Path

from rlrun.runtime.recipe import Recipe


def is_saved(run_dir: Path, recipe: Recipe, step: int) -> bool:
    return recipe.retention is None or recipe.retention.layout.has_position(run_dir, recipe.marker, step)


def rewind(run_dir: Path, recipe: Recipe, first_save: int | None) -> str | None:
    """Point the marker at the newest checkpoint that has its place. Returns what the user should be told."""
    saved = recipe.marker.saved_step(run_dir)
    if recipe.retention is None or is_saved(run_dir, recipe, saved):
        return None
    whole = recipe.retention.layout.whole(run_dir, recipe.marker)
    earlier = max((one.step for one in whole if is_saved(run_dir, recipe, one.step)), default=0)
    problem = f"The checkpoint of step {saved} lacks its place in the data"
    if not earlier and saved != first_save:  # A fork may keep it elsewhere, and its training must not be undone.
        return f"{problem}, as do all others, so the data starts again from its first row."
    recipe.marker.rewind(run_dir, earlier)
    return f"{problem}, so the run goes on from step {earlier}."
