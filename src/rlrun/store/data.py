"""Freezing a run's data: in its backend's format, and as the rows that `train --from` can read again."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlrun.envs.data import for_reward, to_json
from rlrun.envs.layout import ENV_FOLDER, Example, Layout, Split
from rlrun.envs.order import Mix, for_trainer
from rlrun.envs.scans import Scan
from rlrun.envs.sets import Data, DataSet
from rlrun.runtime.files import cache_folder, make_shared_folder, permissions_for_copy
from rlrun.store.job import Job
from rlrun.store.layout import rows_folder

DATA_FOLDER = ".data"
_SPLITS: tuple[Split, ...] = ("train", "eval")
_PARQUET_GROUP_ROWS = 4096
_SPARE_STEPS = 8
"""For a trainer that reads ahead. One that comes to the end of a mix starts it again."""
_DYNAMIC_SAMPLING_FACTOR = 8
"""Dynamic sampling reads more prompts than it trains on. Past this many times more, a mix's order repeats."""

Write = Callable[[dict[str, Any]], object]


def link_data(job: Job, data: Data, layout: Layout) -> None:
    """Convert the data once for all runs, and link it into this one."""
    home, folder, mix = job.directory.parent / DATA_FOLDER, job.directory / ENV_FOLDER, _mix(job, data.train)
    make_shared_folder(home)
    eval_samples = job.run.with_sets_merged().rollout.eval_samples
    scans = {split: [one.scan for one in data.sets if one.split == split] for split in _SPLITS}
    modes = {layout.file_name(split): _mode(scans[split], home) for split in _SPLITS}
    shared = home / _address(_identity(data, layout, mix, eval_samples), modes)
    if not all((shared / name).exists() for name in modes):
        with _filling(shared) as partial:
            _convert(for_trainer(data, mix, eval_samples), layout, partial)
            for name, mode in modes.items():
                _restrict(partial / name, mode)
    _link([shared / name for name in modes], folder)
    for scan in dict.fromkeys(one.scan for one in data.sets):
        if _is_the_users(scan):
            _link(_saved_rows(scan, home), folder / rows_folder(scan.source.split, scan.source.name))


def _mix(job: Job, sets: Sequence[DataSet]) -> Mix | None:
    run, too_long, per_step = job.run, job.facts.too_long, job.run.algorithm.prompts_per_step
    if not run.env.is_mix:
        return None
    steps = job.facts.steps * (_DYNAMIC_SAMPLING_FACTOR if run.algorithm.dynamic_sampling else 1) + _SPARE_STEPS
    if run.model.from_scratch:  # Its vocabulary is made of the rows, and must not depend on the run's length.
        steps = max(steps, *(int((one.rows + len(sets)) / one.share) // per_step + _SPARE_STEPS for one in sets))
    seed = run.run.seed if run.env.shuffle else None
    return Mix(steps * per_step, seed, too_long.train if too_long else ())


def _identity(data: Data, layout: Layout, mix: Mix | None, eval_samples: int) -> list[Any]:
    # A layout is known by what it makes of a sample.
    messages = [{"role": "user", "content": "?"}]
    samples = [layout.row(Example(messages, for_reward("[0]", messages), 1, split)) for split in _SPLITS]
    drawn = mix and [mix.rows, mix.seed, sorted(mix.left_out)]
    rewards = [one.reward if one.agent is None else [one.reward, one.agent] for one in data.sets]
    return [data.digests(), rewards, layout.format, samples, drawn, eval_samples if data.eval[0].name else None]


def _is_the_users(scan: Scan) -> bool:
    """Tell whether a set could be missing elsewhere. Hub data and generated data can be had again."""
    files = scan.source.files
    return len(files) == len(scan.source.origins) and not all(file.is_relative_to(cache_folder()) for file in files)


def _saved_rows(scan: Scan, home: Path) -> list[Path]:
    """Save the rows as they were read. Columns are found in a file's first row, so each choice of them gets a file."""
    mode = _mode([scan], home)
    shared = home / _address(["rows", scan.rows_digest], {"": mode})
    if not (shared / _shard(0)).exists():
        with _filling(shared) as partial:
            for number, (_, reads) in enumerate(itertools.groupby(scan.read_again(), lambda read: read.chosen)):
                with gzip.open(partial / _shard(number), "wt", compresslevel=1, encoding="utf-8") as file:
                    file.writelines(to_json(read.problem.row) + "\n" for read in reads)
                _restrict(partial / _shard(number), mode)
    return list(shared.iterdir())


def _shard(number: int) -> str:
    return f"{number:05d}.jsonl.gz"


def _link(files: Sequence[Path], folder: Path) -> None:
    """Hard links cost no space, and survive copying the run or deleting `.data`."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        own = folder / file.name
        own.unlink(missing_ok=True)
        try:
            os.link(file, own)
        except OSError:  # Some cluster file systems have none.
            own.symlink_to(os.path.relpath(file, folder))


def _mode(scans: Sequence[Scan], folder: Path) -> int:
    mode = 0o444  # Nobody may write: an edit in one run would reach all the others.
    for file in (file for scan in scans for file in scan.source.files):
        mode &= permissions_for_copy(file, folder) | 0o400
    return mode


def _restrict(file: Path, mode: int) -> None:
    file.chmod(file.stat().st_mode & mode)


def _address(identity: object, modes: Mapping[str, int]) -> str:
    # A copy that not all may read is its owner's own.
    readers = [modes, os.geteuid()] if set(modes.values()) != {0o444} else None
    return hashlib.sha256(json.dumps([identity, readers]).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """Lend a folder whose files then move to `target`, each whole and the first last. Two launches may race."""
    partial = target.with_name(f".{uuid.uuid4().hex}")
    partial.mkdir(mode=0o700)
    try:
        yield partial
        target.mkdir(exist_ok=True)
        for file in sorted(partial.iterdir(), reverse=True):
            file.replace(target / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _convert(examples: Iterator[Example], layout: Layout, folder: Path) -> None:
    writer = {"jsonl": _json_lines, "parquet": _parquet}[layout.format]
    with contextlib.ExitStack() as files:
        write = {split: files.enter_context(writer(folder / layout.file_name(split))) for split in _SPLITS}
        for example in examples:
            write[example.split](layout.row(example))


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
