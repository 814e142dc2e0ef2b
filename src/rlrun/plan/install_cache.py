"""The cache of what has been read from each installed framework."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.config.installed import Installed
from rlrun.runtime.files import cache_folder, stamp, write_atomically
from rlrun.runtime.secrets import without_secret_defaults

_TABLE_FORMAT = 3
"""Tables that were kept in another format are not found, and so are read again."""


class Install(NamedTuple):
    """One copy of a framework, as its own interpreter sees it."""

    backend: str
    version: str | None
    """The version that was asked for, if one was."""
    python: str | None
    checkout: str | None
    container: str | None


class Source(NamedTuple):
    """One copy of a framework, as files on this machine."""

    backend: str
    version: str | None
    folders: tuple[str, ...]
    """Those that hold its packages and the entry point."""
    entrypoint: str | None
    config: tuple[str | None, ...] = (None, None)
    """Hydra's --config-path and --config-name, and then what may be overrides of its config groups."""


def from_answer(answer: Mapping[str, Any], *more_sources: str | Path) -> Installed:
    """Build the record of an inspector's answer, which holds for as long as its sources stay as they are."""
    return _installed(answer, {str(path): stamp(path) for path in (*answer.get("sources", ()), *more_sources)})


def keep(install: Install | Source, installed: Installed) -> None:
    _file(install).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_file(install), json.dumps(asdict(installed)))


def recall(install: Install | Source) -> Installed | None:
    """Return what was kept, unless one of its sources has changed since."""
    try:
        installed = Installed(**json.loads(_file(install).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return _if_unchanged(installed)


def recall_from_job(file: Path) -> Installed | None:
    """Return what a job read in its image, whose sources it has stamped itself."""
    try:
        answer = json.loads(file.read_bytes())
        return _if_unchanged(_installed(answer, dict(answer["sources"])))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _installed(answer: Mapping[str, Any], sources: Mapping[str, str | None]) -> Installed:
    release, entrypoint = answer.get("keys_version"), answer.get("entrypoint")
    return Installed(answer.get("version"), without_secret_defaults(answer["tables"]), sources, release, entrypoint)


def _if_unchanged(installed: Installed) -> Installed | None:
    return installed if all(stamp(path) == then for path, then in installed.sources.items()) else None


def _file(install: Install | Source) -> Path:
    name = hashlib.sha256(json.dumps([_TABLE_FORMAT, install]).encode()).hexdigest()[:16]
    return cache_folder() / "installs" / f"{install.backend}-{name}.json"
