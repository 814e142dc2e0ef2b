"""Fingerprints of inputs, so that a changed input makes a new run."""

from __future__ import annotations

import hashlib
from pathlib import Path

_BLOCKS, _BLOCK_BYTES = 64, 16_384
_MODEL_FILES = (
    "config.json",
    "tokenizer*",
    "*.jinja",
    "*.safetensors",
    "pytorch_model*.bin",
    "latest_checkpointed_iteration.txt",
)


def digest(path: Path) -> str | None:
    """Of a file, or of a model's or a tokenizer's folder. None if it cannot be read."""
    try:
        if not path.is_dir():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        files = sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern) if file.is_file()})
        return hashlib.sha256(b"".join(map(_sample, files))).hexdigest()
    except OSError:
        return None


def _sample(path: Path) -> bytes:
    """Weights are too large to read at each launch, and training changes them throughout."""
    size = path.stat().st_size
    sample = hashlib.sha256(f"{path.name} {size}".encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(offset)
            sample.update(file.read(_BLOCK_BYTES))
    return sample.digest()
