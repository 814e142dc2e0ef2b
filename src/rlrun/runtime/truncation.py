"""Whether a checkpoint's file ends before its format says it does, as after a full disk or a node's crash."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_ZIP_START, _ZIP_END, _ZIP_END_BYTES = b"PK\x03\x04", b"PK\x05\x06", 22
_LONGEST_HEADER = 100_000_000


def is_truncated(path: Path, namesakes: Iterable[Path]) -> bool:
    """False for a format that cannot tell. `namesakes` are the same file in the run's other checkpoints."""
    if not path.name.endswith((".safetensors", ".pt", ".bin", ".distcp", ".json", ".metadata")):
        return False
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return any(map(os.path.getsize, namesakes))  # A rank may never have anything to write.
        if path.suffix == ".safetensors":
            return _lacks_tensors(file, size)
        if path.suffix == ".json":
            is_object = file.read(1) == b"{"
            file.seek(max(0, size - 64))
            return is_object and not file.read().rstrip().endswith(b"}")
        if file.read(len(_ZIP_START)) != _ZIP_START:
            return False
        file.seek(max(0, size - _ZIP_END_BYTES))  # torch.save writes an archive, whose index comes last.
        return file.read(len(_ZIP_END)) != _ZIP_END


def _lacks_tensors(file: BinaryIO, size: int) -> bool:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _LONGEST_HEADER:
        return False
    try:
        tensors = json.loads(file.read(header_bytes))
        end = max((tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return True
    return bool(size < 8 + header_bytes + end)
