"""The weights that a run starts from, where they have to be converted first."""

from __future__ import annotations

from pathlib import Path

FOLDER = "parent"
CHECKPOINTS = f"{FOLDER}/checkpoints"
"""A branch's own copy of its parent's checkpoint, and a marker that names it, in the parent's format."""
MODEL = f"{FOLDER}/model"
"""The same weights as a Hugging Face model."""
SCRIPT = f"{FOLDER}/prepare.sh"
"""Makes the one from the other, and then runs its arguments."""

IMPORT_FOLDER = "converted"
IMPORTED = f"{IMPORT_FOLDER}/weights"
"""A link to `model.path` in the trainer's own format, which the runs under one root share."""
IMPORT_SCRIPT = f"{IMPORT_FOLDER}/prepare.sh"

_STEPS = (("the parent's weights", SCRIPT, MODEL), ("model.path", IMPORT_SCRIPT, IMPORTED))


def unconverted(run_dir: Path) -> dict[str, Path]:
    """Return the weights that are still to be converted, in order, each with its script."""
    return {
        weights: run_dir / script
        for weights, script, result in _STEPS
        if (run_dir / script).exists() and not (run_dir / result).exists()
    }


def preparation(run_dir: Path) -> list[str]:
    """Return the prefix for an attempt's command that converts its weights, if any are still unconverted."""
    return [word for script in unconverted(run_dir).values() for word in ("sh", str(script))]
