"""Following `metrics.jsonl` as it grows."""

from __future__ import annotations

import os
import select
from collections.abc import Iterator
from pathlib import Path

from rlrun.runtime.metrics import METRICS_FILE, Row, read_rows

POLL_SECONDS = 1.0


def follow(run_dir: Path, first_step: int, until_closed: int) -> Iterator[Row]:
    """Yield each step once, in rising order, though a restarted trainer drops some and writes them again."""
    seen, is_last_poll = None, False
    while True:
        version = _version(run_dir / METRICS_FILE)
        if version != seen or is_last_poll:
            seen = version
            for row in rising_rows(run_dir, first_step):
                first_step = int(row["step"]) + 1
                yield row
        if is_last_poll:
            return
        is_last_poll = _has_closed(until_closed)


def rising_rows(run_dir: Path, first_step: int = 0) -> Iterator[Row]:
    for row in read_rows(run_dir):
        if isinstance(row["step"], int | float) and row["step"] % 1 == 0 and row["step"] >= first_step:
            first_step = int(row["step"]) + 1
            yield row


def _version(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _has_closed(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], POLL_SECONDS)[0]) and not os.read(descriptor, 4096)
