"""`metrics.jsonl`: one JSON object a step."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from rlrun.runtime.files import read_end, write_atomically

METRICS_FILE = "metrics.jsonl"
_TAIL_BYTES = 8192

Row = dict[str, float]


def append_row(run_dir: Path, row: Mapping[str, float]) -> None:
    # JSON has no NaN, and a value that is not known is left out.
    known = {name: value for name, value in row.items() if math.isfinite(value)}
    with (run_dir / METRICS_FILE).open("a") as file:
        file.write(json.dumps(known) + "\n")


def read_rows(run_dir: Path) -> list[Row]:
    """Return every complete row. A kill can leave the last line truncated."""
    try:
        lines = (run_dir / METRICS_FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return list(filter(None, map(_parse, lines)))


def last_row(run_dir: Path) -> Row | None:
    """Return the last complete row, without reading the whole file."""
    lines = read_end(run_dir / METRICS_FILE, _TAIL_BYTES).splitlines()
    return next(filter(None, map(_parse, reversed(lines))), None)


def version(run_dir: Path) -> tuple[int, int, int] | None:
    """Return a value that changes whenever the file is extended or replaced, or None if there is no file."""
    try:
        status = (run_dir / METRICS_FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def drop_rows_from(run_dir: Path, step: int) -> None:
    """Remove the rows of the steps that are about to be trained again."""
    write_rows(run_dir, [row for row in read_rows(run_dir) if row["step"] < step])


def set_aside_after(run_dir: Path, step: int, target: Path) -> None:
    """Keep a copy of the steps that are about to be trained again."""
    if rows := [row for row in read_rows(run_dir) if row["step"] > step]:
        _write(target, rows)


def write_rows(run_dir: Path, rows: Iterable[Row]) -> None:
    _write(run_dir / METRICS_FILE, rows)


def _write(path: Path, rows: Iterable[Row]) -> None:
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    step = row.get("step") if isinstance(row, dict) else None
    return row if type(step) is int or (type(step) is float and step.is_integer()) else None
