"""Freezing a run's env: its data, its reward and its runner, the sample log's writer, and its backend's adapters."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlrun import backends, runtime
from rlrun.envs.contents import Contents
from rlrun.envs.data import for_reward, to_json
from rlrun.envs.layout import ENV_FOLDER, Example, Layout, Split
from rlrun.envs.reward_code import RewardCode, file_digest
from rlrun.envs.sources import Data, Scan
from rlrun.findings import RlrunError, error
from rlrun.probe.hub import Cache
from rlrun.probe.tokenizer import opens_thought
from rlrun.runtime import sample_log
from rlrun.runtime.files import copy_file, make_shared_folder, permissions_for_copy, write_atomically
from rlrun.store.base_model import pinned
from rlrun.store.job import Job
from rlrun.store.layout import CODE_FOLDER

_RUNNER_PACKAGE = "rlrun_reward"
_RUNNER_MODULES = ("reward", "reward_pool", "reward_worker", "reward_failures", "files", "secrets")
_RUNNER_INIT = "from .reward import Failure, Result, score, score_async, settle\n"
_LOG_PACKAGE = "rlrun_samples"
_LOG_MODULES = ("sample_log", "sample_metrics", "metrics", "state", "files", "secrets")
_LOG_INIT = "from .sample_log import Sample, graded, harmless, record\n"
DATA_FOLDER = ".data"
_SPLITS: tuple[Split, ...] = ("train", "eval")
_PARQUET_GROUP_ROWS = 4096

Write = Callable[[dict[str, Any]], object]


def write_env(job: Job) -> None:
    contents, layout = job.facts.env, backends.get(job.run.backend.name).layout_for(job.run)
    if contents:
        write_reward(job, contents)
    if contents and layout:
        link_data(contents.data, layout, job.directory)
    if job.command.logs_samples:
        _write_sample_log(job)
    for name, source in job.command.files.items():
        _write(job.directory / name, source if isinstance(source, str) else source.read_bytes())


def write_reward(job: Job, contents: Contents) -> None:
    from rlrun.runtime.reward import SPEC_FILE, Spec

    run, folder, code = job.run, job.directory / ENV_FOLDER, contents.reward
    spec = Spec(
        file=str(copy_reward(code, folder / CODE_FOLDER).relative_to(folder)),
        function=code.function,
        timeout=run.env.reward_timeout,
        workers=run.env.reward_workers,
        failed_reward=run.env.failed_reward,
        max_failure_rate=run.env.max_failure_rate,
        max_response_tokens=run.rollout.max_response_tokens or 0,
        overlong_buffer_tokens=run.overlong_buffer_tokens,
        overlong_penalty=run.algorithm.overlong_penalty,
        secrets=run.run.secrets,
        package=code.imports.package,
        largest_batch=max(run.algorithm.samples_per_step, contents.data.eval_rows * run.rollout.eval_samples),
        response_prefix=response_prefix(job, code),
    )
    _write_package(folder / _RUNNER_PACKAGE, _RUNNER_INIT, _RUNNER_MODULES)
    _write(folder / SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")


def response_prefix(job: Job, code: RewardCode) -> str:
    """Return what the reward sees before each response."""
    return "<think>" if job.run.env.reward == "math" and code.version > 1 and _starts_in_thought(job) else ""


def copy_reward(code: RewardCode, folder: Path) -> Path:
    """Copy a reward's files, and return the copy of the one that has the function."""
    for name, path, digest in code.files:
        copy = folder / name
        if os.path.isfile(copy) and file_digest(copy) == digest:
            continue
        if not (os.path.isfile(path) and file_digest(path) == digest):
            message = f"{path} changed after the run was planned. Launch it again."
            raise RlrunError(error("input-changed", message, "env.reward"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        copy_file(path, copy)
    return folder / code.files[0].name


def link_data(data: Data, layout: Layout, run_dir: Path) -> None:
    """Hard-link the converted data into a run. That costs no space, and survives copying it or deleting `.data`."""
    home = run_dir.parent / DATA_FOLDER
    make_shared_folder(home)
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


def _write_sample_log(job: Job) -> None:
    settings, data = job.run.run, (job.run.env.train_data, job.run.env.eval_data)
    mode = 0o666
    for path in filter(os.path.isfile, filter(None, data)):
        mode &= permissions_for_copy(Path(path), job.directory) | 0o622
    spec = sample_log.Spec(None if settings.save_samples == "all" else settings.save_samples, settings.secrets, mode)
    _write_package(job.directory / ENV_FOLDER / _LOG_PACKAGE, _LOG_INIT, _LOG_MODULES)
    _write(job.directory / sample_log.SPEC_FILE, json.dumps(asdict(spec), indent=1) + "\n")


def _write_package(folder: Path, init: str, modules: Iterable[str]) -> None:
    _write(folder / "__init__.py", init)
    for module in modules:
        _write(folder / f"{module}.py", Path(runtime.__file__).with_name(f"{module}.py").read_bytes())


def _starts_in_thought(job: Job) -> bool:
    """Return whether the chat template opens a thought, so that a response that never closes it was cut off."""
    run = pinned(job.run, job.pins)
    template_kwargs = backends.get(run.backend.name).template_kwargs(run)
    return opens_thought(run.model.tokenizer or run.model.path, Cache.of(run.backend.variables), template_kwargs)


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def _mode(scan: Scan, folder: Path) -> int:
    # Nobody may write: an edit in one run would reach all the others.
    origin = scan.source.origin
    return 0o444 & (permissions_for_copy(origin, folder) | 0o400) if isinstance(origin, Path) else 0o444


def _address(data: Data, layout: Layout, modes: Mapping[str, int]) -> str:
    # A layout is known by what it makes of a sample. A copy that not all may read is its owner's own.
    messages = [{"role": "user", "content": "?"}]
    samples = [layout.row(Example(messages, for_reward("[0]", messages), 1, split)) for split in _SPLITS]
    readers = [modes, os.geteuid()] if set(modes.values()) != {0o444} else None
    return hashlib.sha256(json.dumps([data.digests, layout.format, samples, readers]).encode()).hexdigest()[:16]


def _convert(data: Data, layout: Layout, target: Path, modes: Mapping[str, int]) -> None:
    # Each file appears whole, so two launches at once do no harm.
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
