"""Preparing the weights that a run starts from: a branch's copy of its parent's, or a converted `model.path`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
import shutil
from pathlib import Path

from rlrun import backends
from rlrun.config.schema import Run
from rlrun.findings import RlrunError, error
from rlrun.probe import hub
from rlrun.probe.digests import digest
from rlrun.runtime import inheritance
from rlrun.runtime.files import make_shared_folder, write_atomically
from rlrun.store.checkpoints import Source
from rlrun.store.export import preparation_script, write_conversion
from rlrun.store.job import Job

SHARED_FOLDER = ".converted"
"""Under the root. A run whose weights have been removed from there converts them again."""


def has_inherited(run_dir: Path) -> bool:
    return any((run_dir / name).is_dir() for name in (inheritance.MODEL, inheritance.CHECKPOINTS))


def can_convert(run_dir: Path) -> bool:
    """Return whether the folder's conversion script is usable. That of a moved folder names the old place."""
    try:
        script = os.fsdecode((run_dir / inheritance.SCRIPT).read_bytes())
    except OSError:
        return False
    return f" {shlex.quote(str(run_dir / inheritance.MODEL))}\n" in script


def inherit(job: Job) -> None:
    """Give a branch its own copy of its parent's weights, safe from the parent's pruning and cleaning.

    Converting takes time and memory, so it is left to the job's first attempt.
    """
    parent, source, run_dir = job.parent, job.source, job.directory
    if parent is None or source is None or parent.weights(run_dir).exists():
        return
    work, model, copies = (run_dir / name for name in (inheritance.FOLDER, inheritance.MODEL, inheritance.CHECKPOINTS))
    work.mkdir(exist_ok=True)
    if parent.key == "model.path":
        partial = model.with_name(f".{model.name}")
        converter = source.converter(partial, copy=copies / source.checkpoint.path.name)
        in_allocation = job.run.launcher.properties.has_slurm_allocation
        command = write_conversion(source.run, converter, work, [source.run_dir], in_allocation=in_allocation)
        text = preparation_script(command, parent.reference, partial, model, "config.json", spent=[copies])
        write_atomically(run_dir / inheritance.SCRIPT, text)
    if not copies.exists():
        _copy_checkpoint(source, copies, with_optimizer=parent.key != "model.path")


def arrange_import(job: Job) -> None:
    """Arrange to convert `model.path` for a trainer that cannot read it, once for all the runs under a root.

    Converting takes time and memory, so it is left to whichever job starts first.
    """
    run, run_dir = job.as_trained(), job.directory
    link, script = run_dir / inheritance.IMPORTED, run_dir / inheritance.IMPORT_SCRIPT
    backend, shared = backends.get(run.backend.name), run_dir.parent / SHARED_FOLDER
    if backend.importer(run, link) is None:
        script.unlink(missing_ok=True)  # The site may have been given a checkpoint since.
        return
    if link.exists() and not link.is_symlink():  # The folder was copied, with what its links lead to.
        return
    # A run keeps the weights that it began with, as its KL reference, even if the hub has newer ones.
    result = shared / (link.readlink().name if link.exists() else _name(job, run))
    partial = shared / f".{result.name}.{job.id}"
    converter = backend.importer(run, partial)
    assert converter is not None
    make_shared_folder(shared)
    lock = result.with_suffix(".lock")
    with contextlib.suppress(PermissionError):  # Then a teammate has made it.
        lock.touch()
        lock.chmod(shared.stat().st_mode & 0o666)
    link.parent.mkdir(exist_ok=True)
    in_allocation = run.launcher.properties.has_slurm_allocation
    command = write_conversion(run, converter, link.parent, [run_dir], in_allocation=in_allocation)
    proof = Path(job.command.marker.file).name
    write_atomically(script, preparation_script(command, str(run.model.path), partial, result, proof))
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(result, link.parent))


def _copy_checkpoint(source: Source, folder: Path, *, with_optimizer: bool) -> None:
    partial = folder.with_name(f".{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        source.copy_into(partial, with_optimizer=with_optimizer)
    except OSError as problem:
        message = f"The checkpoint {source.checkpoint.path} could not be taken: {problem.strerror}. Launch it again."
        raise RlrunError(error("input-changed", message, "run.init_from")) from problem
    partial.rename(folder)


def _name(job: Job, run: Run) -> str:
    """Name converted weights by their contents, where those can be read: a folder may be given new weights."""
    source = str(run.model.path)
    if job.parent:
        source = f"{job.parent.reference} {job.parent.training}"
    else:
        folder = Path(source) if os.path.isabs(source) else hub.Cache.of(run.variables).model(source)
        if folder and folder.is_dir():
            source = digest(folder) or source
    return f"{run.backend.name}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}"
