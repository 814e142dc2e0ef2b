"""What a run records of the weights and the tokenizer that it starts from, and whether they are still those."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

MEGATRON_MARKER = "latest_checkpointed_iteration.txt"
_BLOCKS, _BLOCK_BYTES = 64, 16_384
_READ_WHOLE_BYTES = 64 * 2**20
_WEIGHTS = ("config.json", "*.safetensors", "pytorch_model*.bin", MEGATRON_MARKER)
_OTHER_PARTS = {
    "tokenizer": ("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "*.model", "*.tiktoken"),
    "chat template": ("*.jinja", "chat_template.json"),
    "generation config": ("generation_config.json",),
}


@dataclass(frozen=True)
class Pin:
    """The recorded identity of a model: its revision if it is from the hub, and otherwise the digests of its parts."""

    path: str
    revision: str | None = None
    digests: Mapping[str, str] = field(default_factory=dict)

    def changed_parts(self, now: Mapping[str, str]) -> str:
        """Return the names of the parts whose digests differ from `now`, as a phrase; empty if none do."""
        return " and ".join(part for part, digest in self.digests.items() if now.get(part, digest) != digest)


def digests_of(path: Path, *, weights: bool) -> dict[str, str]:
    """Return a digest for each part of a model, or nothing if it cannot be read: its user will report that."""
    try:
        if not path.is_dir():
            return {"tokenizer": _digest(path, [path])}
        parts = _OTHER_PARTS | ({"weights": _weight_patterns(path)} if weights else {})
        return {
            part: _digest(path, sorted({file for pattern in patterns for file in path.glob(pattern) if file.is_file()}))
            for part, patterns in parts.items()
        }
    except OSError:
        return {}


def sample(path: Path) -> bytes:
    """Hash spaced blocks of a file. Weights are too large to read whole, and training changes them throughout."""
    size = path.stat().st_size
    digest = hashlib.sha256(f"{path.name} {size}".encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.digest()


def _weight_patterns(folder: Path) -> tuple[str, ...]:
    if not (folder / MEGATRON_MARKER).exists():
        return _WEIGHTS
    named = (folder / MEGATRON_MARKER).read_text(errors="replace").strip()
    iteration = f"iter_{int(named):07d}" if named.isdecimal() else "release"
    return (*_WEIGHTS, f"{iteration}/*.distcp", f"{iteration}/*/*.pt")


def _digest(folder: Path, files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        is_small = file.stat().st_size <= _READ_WHOLE_BYTES
        digest.update(bytes(file.relative_to(folder)) + (file.read_bytes() if is_small else sample(file)))
    return digest.hexdigest()
