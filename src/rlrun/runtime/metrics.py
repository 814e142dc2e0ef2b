"""`metrics.jsonl`: one JSON object a step. A value that is not finite is written as text, which JSON allows."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .files import read_end, write_atomically

METRICS_FILE = "metrics.jsonl"
_TAIL_BYTES = 65_536
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

Row = dict[str, float]


def mean(values: Iterable[float]) -> float:
    """Average values that may not be finite, on which `statistics.fmean` can raise."""
    values = list(values)
    try:
        return math.fsum(values) / len(values)
    except (ValueError, OverflowError):
        return sum(values) / len(values)


def value_at(curve: Mapping[Any, float], step: float) -> float | None:
    """Read a metric by step, on a straight line between the steps that have it. After the last, it stays."""
    if step in curve:
        return curve[step]
    before = max((at for at in curve if at < step), default=None)
    after = min((at for at in curve if at > step), default=None)
    if before is None or after is None:
        return curve.get(before)
    return float(curve[before] + (curve[after] - curve[before]) * (step - before) / (after - before))


def for_json(value: Any) -> Any:
    """Return a value with each number in it that is not finite as its name."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {name: for_json(inner) for name, inner in value.items()}
    return [for_json(inner) for inner in value] if isinstance(value, list) else value


def from_json(value: Any) -> Any:
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def append_row(run_dir: Path, row: Mapping[str, float], name: str = METRICS_FILE) -> None:
    with (run_dir / name).open("a") as file:
        file.write(_line(row))


def read_rows(run_dir: Path) -> list[Row]:
    """Return every complete row. A kill can leave the last line truncated."""
    try:
        lines = (run_dir / METRICS_FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return list(filter(None, map(parse, lines)))


def last_row(run_dir: Path) -> Row | None:
    """Return the last complete row, without reading the whole file."""
    lines = read_end(run_dir / METRICS_FILE, _TAIL_BYTES).splitlines()
    return next(filter(None, map(parse, reversed(lines))), None)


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
    write_atomically(path, "".join(map(_line, rows)))


def _line(row: Mapping[str, float]) -> str:
    return json.dumps(for_json(dict(row))) + "\n"


def parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    step = row.get("step") if isinstance(row, dict) else None
    if not (type(step) is int or (type(step) is float and step.is_integer())):
        return None
    has_names = b'"NaN"' in line or b'Infinity"' in line
    return {name: from_json(value) for name, value in row.items()} if has_names else dict(row)
