"""The weights and the tokenizer that a run starts from: the download cache that holds them, and pinning them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rlrun.config.schema import Run
from rlrun.findings import Finding, error, needs
from rlrun.probe.digests import digest
from rlrun.probe.hub import Cache
from rlrun.runtime.base_model import Pin, digests_of
from rlrun.store.folder import Record

KEYS = ("model.path", "model.tokenizer", "model.megatron_checkpoint")

Digests = Callable[[str, str], Mapping[str, str]]
"""`read_digests`, or a cache of it."""
_PLACES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")
_PLACED = re.compile(rf"\b({'|'.join(_PLACES)})=")


def read_digests(key: str, path: str) -> Mapping[str, str]:
    return digests_of(Path(path), weights=key != "model.tokenizer")


def pins_of(run: Run, run_dir: Path, earlier: Mapping[str, Pin], cache: Cache | None, read: Digests) -> dict[str, Pin]:
    """Pin a run's models. `cache` is None where the nodes use another. A branch's copy of its parent needs no pin."""
    pins = {}
    for key, source in _sources(run):
        revision = earlier[key].revision if key in earlier else None
        if os.path.isabs(source):
            digests = {} if Path(source).is_relative_to(run_dir) else read(key, source)
            if digests:
                pins[key] = Pin(source, digests=digests)
        elif cache and revision:
            pins[key] = Pin(str(cache.snapshot(source, revision)), revision)
        elif cache:
            folder = cache.model(source)
            if folder and folder.is_dir():
                pins[key] = Pin(str(folder), folder.name)
    return pins


def pinned(run: Run, pins: Mapping[str, Pin]) -> Run:
    """Replace each hub name by its revision's folder. Given the name, a trainer would take the newest revision."""
    folders = {
        key.removeprefix("model."): _snapshot(run, source, pins[key])
        for key, source in _sources(run)
        if key in pins and pins[key].revision and not os.path.isabs(source)
    }
    return run.model_copy(update={"model": run.model.model_copy(update=folders)}) if folders else run


def check(run: Run, record: Record, advice: str, read: Digests = read_digests) -> Iterator[Finding]:
    """Yield an error for each model that `run` names which is not the one that the recorded run began with."""
    for key, source in _sources(run):
        pin = record.pins.get(key)
        if os.path.isabs(source):
            if parts := _changed_parts(key, source, record, read):
                message = f"{key} is {source}, and its {parts} files are not those that {record.id} began with."
                yield error("model-changed", f"{message} {advice}", key)
        elif pin and not pin.revision:
            message = f"{key} is the hub's {source}, but {record.id} began with {pin.path}. {advice}"
            yield error("model-changed", message, key)


def missing_revisions(run: Run, pins: Mapping[str, Pin]) -> Iterator[Finding]:
    for key, source in _sources(run):
        pin = pins.get(key)
        if pin and pin.revision and not os.path.isabs(source) and not os.path.isdir(_snapshot(run, source, pin)):
            command = shlex.join(["hf", "download", source, "--revision", pin.revision])
            message = f"The run began with a revision of {source} that is not in the download cache. Run: {command}"
            yield needs("missing-model", message, key)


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


def _changed_parts(key: str, path: str, record: Record, read: Digests) -> str:
    if pin := record.pins.get(key):
        recorded = Pin(pin.path, digests=read(key, pin.path)) if pin.revision else pin
        return recorded.changed_parts(read(key, path))
    # A record from before pins has at most the digest that is in its id.
    before = record.digests.get(key) if not record.saved.get("parent") else None
    return "model" if before and digest(Path(path)) not in (None, before) else ""


def _snapshot(run: Run, name: str, pin: Pin) -> str:
    # The run may have been moved to a machine with another cache.
    here = Cache.of(run.backend.variables).snapshot(name, str(pin.revision))
    return str(here) if here.is_dir() else pin.path


def _sources(run: Run) -> Iterator[tuple[str, str]]:
    return ((key, run.value(key)) for key in KEYS if run.value(key))
