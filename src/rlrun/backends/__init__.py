"""A backend turns a Run into a trainer's command. Each has a folder, or comes from another package."""

from __future__ import annotations

import contextlib
import importlib
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from rlrun.backends.base import Backend
from rlrun.findings import RlrunError, error

ENTRY_POINT_GROUP = "rlrun.backends"


@cache
def _sources() -> dict[str, EntryPoint]:
    folders = [file.parent.name for file in Path(__file__).parent.glob("*/backend.py")]
    own = {name: EntryPoint(name, f"{__name__}.{name}.backend:BACKEND", ENTRY_POINT_GROUP) for name in folders}
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)} | own


def names() -> list[str]:
    return sorted(_sources())


@cache
def get(name: str) -> Backend:
    if name not in _sources():
        message = f"backend.name is {name}, but must be one of {', '.join(names())}. Extend one in `defaults`."
        raise RlrunError(error("bad-value", message, "backend.name"))
    try:
        backend: Backend = _sources()[name].load()
    except (ImportError, AttributeError) as problem:
        message = (
            f"The backend {name} cannot be loaded from {_sources()[name].value}: {problem}. Reinstall its package."
        )
        raise RlrunError(error("broken-backend", message, "backend.name")) from problem
    return backend


def preset_folders() -> list[Path]:
    """Return the `conf` folder beside the module of each backend from another package."""
    modules = (entry.module for entry in _sources().values() if not entry.module.startswith(f"{__name__}."))
    folders = []
    for module in modules:
        with contextlib.suppress(ImportError):  # It is reported when the backend is used.
            folders.append(Path(str(importlib.import_module(module).__file__)).with_name("conf"))
    return [folder for folder in folders if folder.is_dir()]
