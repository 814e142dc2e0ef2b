"""A branch's own copy of its parent's weights."""

from __future__ import annotations

FOLDER = "parent"
CHECKPOINTS = f"{FOLDER}/checkpoints"
"""The parent's checkpoint and a marker that names it, in the parent's format."""
MODEL = f"{FOLDER}/model"
"""The same weights as a Hugging Face model."""
