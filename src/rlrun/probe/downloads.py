"""Filling the download cache, so that a job neither waits for the hub nor needs to reach it."""

from __future__ import annotations

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from rlrun.findings import RlrunError, needs
from rlrun.probe import hub
from rlrun.probe.needs import Extra, HubDataset, Pretrained

_SMALL_FILES = ("*.json", "*.jinja", "*.py")
_TOKENIZER_FILES = ("*.txt", "*.model", "*.tiktoken")
_WEIGHT_FORMS = ("model.safetensors", "model*.safetensors", "*.safetensors", "pytorch_model*.bin")
"""The first that a model has is the one that is loaded."""
_NO_DATASETS = 3
_LOAD_DATASET = f"""\
import sys
try:
    import datasets
except ImportError:
    sys.exit({_NO_DATASETS})
try:
    datasets.load_dataset(*sys.argv[1:])
except Exception as problem:
    print()
    print(" ".join(str(problem).split()) or type(problem).__name__)
    sys.exit(1)
"""
_MOVE_THE_CACHE = "Export HF_HOME=FOLDER, on a disk that has room and that the nodes see."


def needed_files(names: Iterable[str], *, weights: bool) -> list[str]:
    """Choose the files to download. Those that make a model count as cached come last, in case of interruption."""
    names = sorted(names)
    forms = ([name for name in names if fnmatchcase(name, form)] for form in _WEIGHT_FORMS)
    shards = next(filter(None, forms), []) if weights else []
    small = [name for name in names if any(fnmatchcase(name, form) for form in _SMALL_FILES + _TOKENIZER_FILES)]
    small = [name for name in small if not name.endswith(".index.json") or _indexes(name, shards)]
    return [*sorted(small, key=lambda name: (hub.is_vocabulary(name), name != "tokenizer.json")), *shards]


def _indexes(index: str, shards: Sequence[str]) -> bool:
    return len(shards) > 1 and Path(index.removesuffix(".index.json")).suffix == Path(shards[0]).suffix


def download_model(need: Pretrained, cache: hub.Cache, endpoint: str | None) -> None:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api, name = HfApi(endpoint), need.source
    try:
        sizes = {file.path: file.size for file in api.list_repo_tree(name) if isinstance(file, RepoFile)}
        files, folder = needed_files(sizes, weights=need.weights), cache.model(name)
        _require_room(need, cache, sum(sizes[file] for file in files if not (folder and (folder / file).exists())))
        # `snapshot_download` would record the files that it left out, and a later call without a network then fails.
        for file in files:
            api.hf_hub_download(name, file, cache_dir=cache.models)
    except RlrunError:
        raise
    except Exception as problem:  # The hub's HTTP library, and so its exceptions, differ between versions.
        raise _refusal(need, _why_not_written(problem, cache) or f"{hub.obstacle(problem, endpoint)}.") from problem
    folder = cache.model(name) or cache.models
    if parts := hub.missing_parts(folder, weights=need.weights, tokenizer=need.tokenizer):
        raise _refusal(need, f"on the hub it has no {' and no '.join(parts)}.")


def _require_room(need: Pretrained, cache: hub.Cache, size: int) -> None:
    free = shutil.disk_usage(next(filter(os.path.exists, (cache.models, *cache.models.parents)))).free
    if size > free:
        sizes = f"it takes {size / 2**30:,.1f} GiB, and {cache.models} has room for {free / 2**30:,.1f}"
        raise _refusal(need, f"{sizes}. {_MOVE_THE_CACHE}")


def _why_not_written(problem: Exception, cache: hub.Cache) -> str | None:
    """Explain a failure to write the cache. The hub's transfer library is not Python, and gives only text."""
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR):
        if os.strerror(number) in str(problem):
            return f"{cache.models} cannot be written to ({os.strerror(number)}). {_MOVE_THE_CACHE}"
    return None


def _refusal(need: Pretrained, why: str) -> RlrunError:
    message = f"{need.key} is {need.source}, which could not be downloaded: {why} Or give a copy: {need.key}=FOLDER."
    return RlrunError(needs("missing-model", message, need.key))


def download_dataset(need: HubDataset, pythons: Iterable[str], folder: str, variables: Mapping[str, str]) -> None:
    """Download with the first of `pythons` that has `datasets`: an older version cannot read a newer's cache."""
    for python in dict.fromkeys(filter(shutil.which, [*pythons, sys.executable])):
        command = [python, "-c", _LOAD_DATASET, need.name, *filter(None, [need.config])]
        ran = subprocess.run(
            command,
            cwd=folder if os.path.isdir(folder) else None,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
        )
        if ran.returncode == 0:
            return
        if ran.returncode != _NO_DATASETS:
            why = ran.stdout.strip().rpartition("\n")[2].rstrip(".") or f"{python} exited with status {ran.returncode}"
            message = f"{need.key} loads the data set {need.name}, which could not be downloaded: {why}."
            fix = f"Where there is a network, fill the cache with: {need.by_hand()}"
            raise RlrunError(needs("missing-data", f"{message} {fix}", need.key))
    raise RlrunError(*filter(None, [Extra("data", ("datasets",)).check(use_network=True)]))
