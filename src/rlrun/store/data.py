"""`ROOT/.data/`: data in a backend's layout, written once for all the runs that share it, under a hash of it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlrun.envs.data import for_reward, to_json
from rlrun.envs.layout import ENV_FOLDER, Example, Layout, Split
from rlrun.envs.sources import Data, Scan
from rlrun.runtime.files import make_shared_folder, permissions_for_copy

DATA_FOLDER = ".data"
_SPLITS: tuple[Split, ...] = ("train", "eval")
_PARQUET_GROUP_ROWS = 4096

Write = Callable[[dict[str, Any]], object]


def link_data(data: Data, layout: Layout, run_dir: Path) -> None:
    """Hard links cost no space, and leave a run whole when it is copied or `.data` is deleted."""
    make_shared_folder(home := run_dir.parent / DATA_FOLDER)
    modes = {"train": _mode(data.train, home), "eval": _mode(data.eval or data.train, home)}
    shared = home / _address(data, layout, modes)
    if not all((shared / layout.file_name(split)).exists() for split in _SPLITS):
        _convert(data, layout, shared, modes)
    (run_dir / ENV_FOLDER).mkdir(exist_ok=True)
    for name in map(layout.file_name, _SPLITS):
        own = run_dir / ENV_FOLDER / name
        own.unlink(missing_ok=True)
        try:
            os.link(shared / name, own)
        except OSError:  # Some cluster file systems have none.
            own.symlink_to(os.path.relpath(shared / name, own.parent))


def _mode(scan: Scan, folder: Path) -> int:
    """Nobody may write: an edit in one run would reach all the others."""
    origin = scan.source.origin
    return 0o444 & (permissions_for_copy(origin, folder) | 0o400 if isinstance(origin, Path) else 0o444)


def _address(data: Data, layout: Layout, modes: Mapping[str, int]) -> str:
    """A layout is known by what it makes of a sample. A copy that not all may read is its owner's own."""
    messages = [{"role": "user", "content": "?"}]
    samples = [layout.row(Example(messages, for_reward("[0]", messages), 1, split)) for split in _SPLITS]
    readers = [modes, os.geteuid()] if set(modes.values()) != {0o444} else None
    return hashlib.sha256(json.dumps([data.digests, layout.format, samples, readers]).encode()).hexdigest()[:16]


def _convert(data: Data, layout: Layout, target: Path, modes: Mapping[str, int]) -> None:
    """Each file appears whole, so two launches at once do no harm."""
    partial = target.with_name(f".{uuid.uuid4().hex}")
    partial.mkdir(mode=0o700)
    writer = {"jsonl": _json_lines, "parquet": _parquet}[layout.format]
    try:
        with contextlib.ExitStack() as files:
            write = {split: files.enter_context(writer(partial / layout.file_name(split))) for split in _SPLITS}
            for example in data.examples():
                write[example.split](layout.row(example))
        target.mkdir(exist_ok=True)
        for split in _SPLITS:
            file = partial / layout.file_name(split)
            file.chmod(file.stat().st_mode & modes[split])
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
