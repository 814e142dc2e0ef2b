"""`ROOT/.data/`: data in a backend's layout, written once for all the runs that share it, under a hash of it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlrun.envs.data import to_json
from rlrun.envs.layout import ENV_FOLDER, Example, Layout, Split
from rlrun.envs.sources import Data
from rlrun.runtime.files import make_shared_folder

DATA_FOLDER = ".data"
_SPLITS: tuple[Split, ...] = ("train", "eval")
_PARQUET_GROUP_ROWS = 4096

Write = Callable[[dict[str, Any]], object]


def link_data(data: Data, layout: Layout, run_dir: Path) -> None:
    """Hard links cost no space, and leave a run whole when it is copied or `.data` is deleted."""
    shared = run_dir.parent / DATA_FOLDER / _address(data, layout)
    if not all((shared / layout.file_name(split)).exists() for split in _SPLITS):
        _convert(data, layout, shared)
    (run_dir / ENV_FOLDER).mkdir(exist_ok=True)
    for name in map(layout.file_name, _SPLITS):
        own = run_dir / ENV_FOLDER / name
        own.unlink(missing_ok=True)
        try:
            os.link(shared / name, own)
        except OSError:  # Some cluster file systems have none.
            own.symlink_to(os.path.relpath(shared / name, own.parent))


def _address(data: Data, layout: Layout) -> str:
    """A layout is known by what it makes of a sample."""
    samples = [layout.row(Example([{"role": "user", "content": "?"}], "[]", 1, split)) for split in _SPLITS]
    return hashlib.sha256(json.dumps([data.digests, layout.format, samples]).encode()).hexdigest()[:16]


def _convert(data: Data, layout: Layout, target: Path) -> None:
    """Each file appears whole, so two launches at once do no harm."""
    partial = target.with_name(f".{uuid.uuid4().hex}")
    make_shared_folder(target.parent)
    partial.mkdir()
    writer = {"jsonl": _json_lines, "parquet": _parquet}[layout.format]
    try:
        with contextlib.ExitStack() as files:
            write = {split: files.enter_context(writer(partial / layout.file_name(split))) for split in _SPLITS}
            for example in data.examples():
                write[example.split](layout.row(example))
        target.mkdir(exist_ok=True)
        for file in list(partial.iterdir()):
            file.chmod(file.stat().st_mode & 0o444)  # An edit in one run would reach all the others.
            file.replace(target / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _json_lines(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", errors="replace") as file:
        yield lambda row: file.write(to_json(row) + "\n")


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    import pyarrow
    from pyarrow import parquet

    rows: list[dict[str, Any]] = []
    writer: Any = None

    def flush() -> None:
        nonlocal writer
        table = pyarrow.Table.from_pylist(rows, schema=writer and writer.schema)
        writer = writer or parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
        rows.clear()

    def write(row: dict[str, Any]) -> None:
        if len(rows) == _PARQUET_GROUP_ROWS:
            flush()
        rows.append(row)

    try:
        yield write
        flush()
    finally:
        if writer:
            writer.close()
