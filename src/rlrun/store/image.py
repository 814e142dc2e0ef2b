"""Freezing the check that a job makes of an image whose keys planning could not read."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from rlrun import backends
from rlrun.backends.framework import SHARED_ADAPTER_FOLDER, FrameworkBackend
from rlrun.backends.native.syntax import HydraOverrides
from rlrun.config.schema import Run
from rlrun.runtime import inspection
from rlrun.runtime.files import make_shared_folder, write_atomically
from rlrun.runtime.image_check import CHECK_FILE, FOLDER, QUESTION_FILE, ImageCheck
from rlrun.store.job import Job

IMAGES_FOLDER = ".images"
"""In the run root, since a node may not see the user's cache."""


def is_checked_in_job(run: Run) -> bool:
    """Tell whether the image's keys are unknown, or are those of a registry's tag, which may since have moved."""
    image, backend = run.backend.container, backends.get(run.backend.name)
    if not (image and backend.inspector and isinstance(backend, FrameworkBackend)):
        return False
    return run.installed is None or run.installed.sources.get(image, "") is None


def tables_file(run: Run) -> Path | None:
    """Return the file in which a job leaves the keys of this run's image."""
    settings, inspector = run.backend, backends.get(run.backend.name).inspector
    if not (settings.container and inspector):
        return None
    install = [settings.container, settings.python, run.variables.get("PYTHONPATH"), _question(run), _digest(inspector)]
    name = hashlib.sha256(json.dumps(install).encode()).hexdigest()[:16]
    return Path(run.run.root, IMAGES_FOLDER, f"{settings.name}-{name}.json")


def inspector_files(inspector: Path) -> list[Path]:
    """List the modules that an inspector may import."""
    return sorted([*inspector.parent.glob("*.py"), *SHARED_ADAPTER_FOLDER.glob("*.py")])


def write_image_check(job: Job) -> None:
    run, folder, backend = job.run, job.directory / FOLDER, backends.get(job.run.backend.name)
    shutil.rmtree(folder, ignore_errors=True)
    if not is_checked_in_job(run):
        return
    kept, checkout = tables_file(run), run.backend.checkout
    assert isinstance(backend, FrameworkBackend)
    assert backend.inspector
    assert kept
    version, table = backend.version_of(run), backend.table(run)
    written = [argument.words[0].partition("=")[0] for argument in job.command.arguments]
    # A key that rlrun's own table lacks is the user's, for code that no inspector reads.
    keys = list(dict.fromkeys(filter(table.has, (name.lstrip("+-") for name in written))))
    check = ImageCheck(
        image=str(run.backend.container),
        framework=backend.title,
        inspector=f"{FOLDER}/{backend.inspector.name}",
        engine=version.engine_of(run),
        keys=keys,
        config_keys=[name for name in keys if name in written] if isinstance(version.syntax, HydraOverrides) else [],
        tables_file=str(kept),
        checkout=checkout if checkout and os.path.isdir(checkout) else None,
    )
    make_shared_folder(kept.parent)
    folder.mkdir(exist_ok=True)
    for file in (Path(inspection.__file__), *inspector_files(backend.inspector)):
        write_atomically(folder / file.name, file.read_bytes())
    write_atomically(job.directory / QUESTION_FILE, json.dumps(_question(run)) + "\n")
    write_atomically(job.directory / CHECK_FILE, json.dumps(asdict(check), indent=1) + "\n")


def _question(run: Run) -> dict[str, Any]:
    return {
        "version": run.backend.version,
        "checkout": run.backend.checkout,
        "entrypoint": run.backend.entrypoint,
        "config": backends.get(run.backend.name).config_choice(run),
    }


@cache
def _digest(inspector: Path) -> str:
    """Hash an inspector's code. A run that an older rlrun froze may describe the same image otherwise."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in inspector_files(inspector))).hexdigest()
