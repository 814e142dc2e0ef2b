"""Converting `model.path` for a trainer that cannot read it, once for all the runs under a root."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from rlrun import backends
from rlrun.config.schema import Run
from rlrun.probe import hub
from rlrun.probe.digests import digest
from rlrun.runtime import inheritance
from rlrun.runtime.files import make_shared_folder, write_atomically
from rlrun.store.export import preparation_script, write_conversion
from rlrun.store.job import Job

SHARED_FOLDER = ".converted"
"""Under the root. A run whose weights have been removed from there converts them again."""


def arrange_import(job: Job) -> None:
    """Converting takes time and memory, so it is left to whichever job starts first."""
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
    command = write_conversion(run, converter, link.parent, [run_dir], in_allocation=run.launcher.name == "slurm")
    proof = Path(job.command.marker.file).name
    write_atomically(script, preparation_script(command, str(run.model.path), partial, result, proof))
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(result, link.parent))


def _name(job: Job, run: Run) -> str:
    """By their contents, where those can be read: a folder may be given new weights."""
    source = str(run.model.path)
    if job.parent:
        source = f"{job.parent.reference} {job.parent.training}"
    elif folder := Path(source) if os.path.isabs(source) else hub.Cache.of(run.variables).model(source):
        source = (folder.is_dir() and digest(folder)) or source
    return f"{run.backend.name}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}"
