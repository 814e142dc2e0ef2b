"""Preparing jobs' inputs before they are frozen: downloading from the hub once, and pinning their base weights."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from rlrun import backends
from rlrun.findings import RlrunError
from rlrun.launch import registry
from rlrun.probe import downloads
from rlrun.probe.hub import Cache
from rlrun.probe.needs import HubDataset, Pretrained
from rlrun.runtime.base_model import Pin
from rlrun.store import base_model
from rlrun.store.base_model import cache_of
from rlrun.store.folder import RunFolder
from rlrun.store.freeze import has_reached_its_end
from rlrun.store.job import Job

_OFFLINE = "HF_HUB_OFFLINE"


def download(jobs: Sequence[Job], *, fresh: bool) -> None:
    """Download what the jobs read from the hub, once, before any of them is started or queued."""
    missing: dict[tuple[Pretrained | HubDataset, Cache], Job] = {}
    for job in jobs:
        # A run that is resumed as it was frozen has no plan to refuse it on an offline site.
        cache = cache_of(job.run)
        if cache and not (job.is_frozen and job.command.variables.get(_OFFLINE)):
            for need in _from_the_hub(job):
                is_new = (need, cache) not in missing and not need.is_in(cache)
                if is_new and (fresh or not has_reached_its_end(job)):
                    missing[need, cache] = job
    is_used: dict[Cache, bool] = {}
    for (need, cache), job in missing.items():
        if cache not in is_used:
            is_used[cache] = registry.get(job.run.launcher.name).uses_cache(job, cache)
        name = need.source if isinstance(need, Pretrained) else need.name
        if not is_used[cache]:
            print(f"The cluster does not use {cache.models}, so its nodes download {name!r}.", file=sys.stderr)
        elif not need.is_in(cache):
            print(f"Downloading {name!r}.", file=sys.stderr)
            _download(need, cache, job)


def pin(jobs: Sequence[Job], *, fresh: bool) -> list[Job]:
    """Return the jobs with the weights that each starts from pinned. Those must have been downloaded."""
    read, is_used, pinned = cache(base_model.read_digests), dict[Cache, bool](), []
    for job in jobs:
        if job.is_frozen or (not fresh and has_reached_its_end(job)):
            pinned.append(job)
            continue
        run, downloads = job.as_trained(), cache_of(job.run)
        names = (source for source in map(run.value, base_model.KEYS) if source and not os.path.isabs(source))
        if downloads and downloads not in is_used and any(map(downloads.model, names)):
            is_used[downloads] = registry.get(run.launcher.name).uses_cache(job, downloads)
        shared = downloads if downloads and is_used.get(downloads, True) else None
        pins = base_model.pins_of(run, job.directory, {} if fresh else _recorded(job), shared, read)
        if missing := list(base_model.missing_revisions(run, pins)):
            raise RlrunError(*missing)
        with_pins, command = replace(job, pins=pins), job.command
        if any(one.revision for one in pins.values()):
            command = backends.get(run.backend.name).translate(with_pins.as_trained(), job.facts, job.directory)
        pinned.append(replace(with_pins, command=command))
    return pinned


def _from_the_hub(job: Job) -> Iterator[Pretrained | HubDataset]:
    for need in backends.get(job.run.backend.name).needs(job.run):
        if isinstance(need, Pretrained):
            if need.is_on_the_hub and not (job.parent and job.parent.key == need.key):
                yield need
        elif isinstance(need, HubDataset):
            yield need


def _download(need: Pretrained | HubDataset, cache: Cache, job: Job) -> None:
    # That the nodes are to stay offline is the reason to download here.
    variables = {name: value for name, value in job.command.variables.items() if not name.endswith("_OFFLINE")}
    if isinstance(need, Pretrained):
        downloads.download_model(need, cache, variables.get("HF_ENDPOINT"))
    else:
        pythons = [] if job.run.backend.container else [job.command.runner[0]]
        downloads.download_dataset(need, pythons, job.command.directory, cache.variables() | variables)


def _recorded(job: Job) -> dict[str, Pin]:
    # A run that has saved nothing starts over anyway.
    with contextlib.suppress(RlrunError):
        if job.command.marker.saved_step(job.directory):
            return RunFolder(job.directory).read().pins
    return {}
