"""Fixing which weights each job starts from, once they are downloaded and before it is frozen."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from rlrun import backends
from rlrun.findings import RlrunError
from rlrun.launch import registry
from rlrun.probe.hub import Cache
from rlrun.runtime.base_model import Pin
from rlrun.store import base_model
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import has_reached_its_end
from rlrun.store.hub_cache import cache_of
from rlrun.store.job import Job


def pin(jobs: Sequence[Job], *, fresh: bool) -> list[Job]:
    read, is_used, pinned = cache(base_model.read_digests), dict[Cache, bool](), []
    for job in jobs:
        if job.is_frozen or (not fresh and has_reached_its_end(job)):
            pinned.append(job)
            continue
        run, downloads = job.as_trained(), cache_of(job.run)
        names = (source for key in base_model.KEYS if (source := run.value(key)) and not os.path.isabs(source))
        if downloads and downloads not in is_used and any(map(downloads.model, names)):
            is_used[downloads] = registry.get(run.launcher.name).uses_cache(job, downloads)
        shared = downloads if downloads and is_used.get(downloads, True) else None
        pins = base_model.pins_of(run, job.directory, {} if fresh else _recorded(job), shared, read)
        if missing := list(base_model.missing_revisions(run, pins)):
            raise RlrunError(*missing)
        pinned.append(_translated(replace(job, pins=pins)))
    return pinned


def _recorded(job: Job) -> dict[str, Pin]:
    """A run that has saved nothing starts over anyway."""
    with contextlib.suppress(RlrunError):
        if job.command.marker.saved_step(job.directory):
            return RunFolder(job.directory).read().pins
    return {}


def _translated(job: Job) -> Job:
    if not any(one.revision for one in job.pins.values()):
        return job
    return replace(
        job, command=backends.get(job.run.backend.name).translate(job.as_trained(), job.facts, job.directory)
    )
