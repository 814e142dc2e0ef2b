"""A branch's own copy of its parent's weights."""

from __future__ import annotations

from pathlib import Path

FOLDER = "parent"
CHECKPOINTS = f"{FOLDER}/checkpoints"
"""The parent's checkpoint and a marker that names it, in the parent's format."""
MODEL = f"{FOLDER}/model"
"""The same weights as a Hugging Face model."""
SCRIPT = f"{FOLDER}/prepare.sh"
"""Makes the one from the other, and then runs its arguments."""


def preparation(run_dir: Path) -> list[str]:
    """What precedes an attempt's command for as long as the weights are not converted."""
    is_due = (run_dir / SCRIPT).exists() and not (run_dir / MODEL).exists()
    return ["sh", str(run_dir / SCRIPT)] if is_due else []
