"""Giving a branch its own copy of its parent's weights, which no pruning or cleaning of the parent can take."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from rlrun.findings import RlrunError, error
from rlrun.runtime import inheritance
from rlrun.runtime.files import write_atomically
from rlrun.store.checkpoints import Source
from rlrun.store.export import preparation_script, write_conversion
from rlrun.store.job import Job


def has_inherited(run_dir: Path) -> bool:
    return any((run_dir / name).is_dir() for name in (inheritance.MODEL, inheritance.CHECKPOINTS))


def can_convert(run_dir: Path) -> bool:
    """Whether the script that is there will do. That of a moved folder names the old place."""
    try:
        script = os.fsdecode((run_dir / inheritance.SCRIPT).read_bytes())
    except OSError:
        return False
    return f" {shlex.quote(str(run_dir / inheritance.MODEL))}\n" in script


def inherit(job: Job) -> None:
    """Converting takes time and memory, so it is left to the job's first attempt."""
    parent, source, run_dir = job.parent, job.source, job.directory
    if parent is None or source is None or parent.weights(run_dir).exists():
        return
    work, model, copies = (run_dir / name for name in (inheritance.FOLDER, inheritance.MODEL, inheritance.CHECKPOINTS))
    work.mkdir(exist_ok=True)
    if parent.key == "model.path":
        partial = model.with_name(f".{model.name}")
        converter = source.converter(partial, copy=copies / source.checkpoint.path.name)
        in_allocation = job.run.launcher.name == "slurm"
        command = write_conversion(source.run, converter, work, [source.run_dir], in_allocation=in_allocation)
        text = preparation_script(command, parent.reference, partial, model, "config.json", spent=[copies])
        write_atomically(run_dir / inheritance.SCRIPT, text)
    if not copies.exists():
        _copy_checkpoint(source, copies, with_optimizer=parent.key != "model.path")


def _copy_checkpoint(source: Source, folder: Path, *, with_optimizer: bool) -> None:
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        source.copy_into(partial, with_optimizer=with_optimizer)
    except OSError as problem:
        message = f"The checkpoint {source.checkpoint.path} could not be taken: {problem.strerror}. Launch it again."
        raise RlrunError(error("input-changed", message, "run.init_from")) from problem
    partial.rename(folder)
