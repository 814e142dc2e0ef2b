"""Fingerprints of inputs, so that a changed input makes a new run."""

from __future__ import annotations

import hashlib
from pathlib import Path

from rlrun.runtime.base_model import sample

_MODEL_FILES = (
    "config.json",
    "tokenizer*",
    "*.jinja",
    "*.safetensors",
    "pytorch_model*.bin",
    "latest_checkpointed_iteration.txt",
)


def digest(path: Path) -> str | None:
    """Hash a file, or a model's or a tokenizer's folder. Return None if it cannot be read."""
    try:
        if not path.is_dir():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        files = sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern) if file.is_file()})
        return hashlib.sha256(b"".join(map(sample, files))).hexdigest()
    except OSError:
        return None
