"""What `rlrun doctor` read from each installed framework, kept for planning."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlrun.runtime.files import cache_folder, stamp, write_atomically

_TABLE_FORMAT = 2
"""Tables that were kept in another format are not found, until the doctor reads them again."""


class Install(NamedTuple):
    """One copy of a framework."""

    backend: str
    version: str | None
    python: str | None
    checkout: str | None
    container: str | None


@dataclass(frozen=True, eq=False)
class Installed:
    """What an inspector found in one install."""

    version: str | None
    tables: Mapping[str, Any]
    """Its key table for each training engine, as its inspector reported them."""
    sources: Mapping[str, str | None] = field(default_factory=dict)
    """The files that they were read from, each with its stamp at the time."""


def keep(install: Install, installed: Installed) -> None:
    _file(install).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_file(install), json.dumps(asdict(installed)))


def recall(install: Install) -> Installed | None:
    """Return what was kept, unless one of its sources has changed since."""
    try:
        installed = Installed(**json.loads(_file(install).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return installed if all(stamp(path) == then for path, then in installed.sources.items()) else None


def _file(install: Install) -> Path:
    name = hashlib.sha256(json.dumps([_TABLE_FORMAT, install]).encode()).hexdigest()[:16]
    return cache_folder() / "installs" / f"{install.backend}-{name}.json"
