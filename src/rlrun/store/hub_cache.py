"""The download cache that a run's nodes use."""

from __future__ import annotations

import os
import re

from rlrun.config.schema import Run
from rlrun.probe.hub import Cache

_PLACES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")
_PLACED = re.compile(rf"\b({'|'.join(_PLACES)})=")


def cache_of(run: Run) -> Cache | None:
    """Return the cache that a run's nodes use, or None if this machine cannot fill it."""
    own = run.backend.variables
    # A folder whose parent is not here either is taken to be in an image, or on the nodes' own disks.
    parents = (os.path.dirname(os.path.normpath(own[name])) for name in _PLACES if own.get(name))
    if placed_by_setup(run) or not all(map(os.path.isdir, parents)):
        return None
    return Cache.of(own)


def placed_by_setup(run: Run) -> str | None:
    """Return the variable with which `launcher.setup` moves the cache."""
    found = _PLACED.search("\n".join(run.launcher.setup))
    return found[1] if found else None
