"""Hugging Face models and data sets: in a folder, in the download cache, or on the hub."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

HUB_TIMEOUT_SECONDS = 30
CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN_PATH"),
    *("HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HOME"),
)
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_LFS_POINTER = b"version https://git-lfs"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "*.tiktoken", "*.model")


def missing_parts(folder: Path, *, weights: bool, tokenizer: bool) -> list[str]:
    """Name the parts that a model's folder lacks."""
    wanted = {"config.json": ("config.json",), "weights": _WEIGHTS} if weights else {}
    wanted |= {"tokenizer": _TOKENIZERS} if tokenizer else {}
    missing = [
        part
        for part, patterns in wanted.items()
        if not any(_is_present(file) for pattern in patterns for file in folder.glob(pattern))
    ]
    return missing or (_missing_shards(folder)[:1] if weights else [])


def is_vocabulary(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _TOKENIZERS)


def _is_present(file: Path) -> bool:
    """Tell whether a file has its contents, and is not a broken link or the pointer of a clone without Git LFS."""
    try:
        with file.open("rb") as stream:
            return stream.read(len(_LFS_POINTER)) != _LFS_POINTER
    except OSError:
        return False


def _missing_shards(folder: Path) -> list[str]:
    """Return the shards that an interrupted download or copy left out, of the first weight format present."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if _is_present(folder / name):
            break
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = set(json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values())
            missing = [shard for shard in sorted(shards) if not _is_present(folder / shard)]
            # The index of a form that was not downloaded at all says nothing about the other.
            if len(missing) < len(shards):
                return missing
    return []


@dataclass(frozen=True)
class Cache:
    """The cache folders of Hugging Face's libraries. Importing the libraries to ask would be slow."""

    home: Path
    models: Path
    datasets: Path
    token: Path

    @classmethod
    def of(cls, run_variables: Mapping[str, str] | None = None) -> Cache:
        """Locate the cache as the trainer would: a run's variables override the shell's."""
        own = run_variables or {}
        return _cache(*(own.get(name, os.environ.get(name)) for name in CACHE_VARIABLES), os.getcwd())

    def variables(self) -> dict[str, str]:
        places = (self.home, self.models, self.datasets, self.token)
        return dict(zip(CACHE_VARIABLES, map(str, places), strict=False))

    def model(self, name: str) -> Path | None:
        """Return the folder of a model's main branch, or None if it is not cached."""
        try:
            return self.snapshot(name, (self._repository(name) / "refs" / "main").read_text().strip())
        except (OSError, ValueError):
            return None

    def snapshot(self, name: str, revision: str) -> Path:
        return self._repository(name) / "snapshots" / revision

    def _repository(self, name: str) -> Path:
        return self.models / ("models--" + name.replace("/", "--"))

    def has_model(self, name: str, *, weights: bool, tokenizer: bool) -> bool:
        folder = self.model(name)
        return folder is not None and not missing_parts(folder, weights=weights, tokenizer=tokenizer)

    def dataset(self, name: str) -> Path:
        """Return a data set's folder. `datasets` writes the name in snake case, but not the owner."""
        owner, _, own = name.rpartition("/")
        snake = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", own).lower()
        return self.datasets / (f"{owner}___{snake}" if "/" in name else snake)

    def has_dataset(self, name: str, config: str | None) -> bool:
        """Tell whether a data set is prepared, the only form that `load_dataset` can read without a network."""
        infos = self.dataset(name).glob(f"{glob.escape(config) if config else '*'}/*/*/dataset_info.json")
        return any(info.parent.suffix != ".incomplete" for info in infos)


@functools.lru_cache(16)
def _cache(*values: str | None) -> Cache:
    home, models, datasets, token, legacy_models, xdg, _, _ = values
    home = home or f"{xdg or '~/.cache'}/huggingface"
    places = (home, models or legacy_models or f"{home}/hub", datasets or f"{home}/datasets", token or f"{home}/token")
    return Cache(*(Path(os.path.abspath(os.path.expanduser(os.path.expandvars(place)))) for place in places))


def is_cached(name: str, *, weights: bool, tokenizer: bool) -> bool:
    return Cache.of().has_model(name, weights=weights, tokenizer=tokenizer)


def read_config(source: str, cache: Cache | None = None) -> dict[str, Any]:
    """Read the config.json of a folder or of a cached model. The result is empty if there is none to read."""
    folder = Path(source) if os.path.isabs(source) else (cache or Cache.of()).model(source)
    try:
        config = json.loads((folder / "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def download_obstacle(name: str, filename: str, endpoint: str | None) -> str | None:
    """Return why a file of this model cannot be downloaded now, or None if it can."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        get_hf_file_metadata(hf_hub_url(name, filename, endpoint=endpoint), timeout=HUB_TIMEOUT_SECONDS)
    except Exception as problem:  # The hub's HTTP library, and so its exceptions, differ between versions.
        return obstacle(problem, endpoint)
    return None


def obstacle(problem: BaseException, endpoint: str | None) -> str:
    """Describe an exception of the hub's client, as a clause."""
    from huggingface_hub import constants, errors

    if isinstance(problem, errors.LocalEntryNotFoundError) and problem.__cause__:
        problem = problem.__cause__
    if isinstance(problem, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids a download"
    if isinstance(problem, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    if isinstance(problem, errors.HFValidationError):
        return "it is not a valid hub name"
    if isinstance(problem, errors.HfHubHTTPError) and getattr(problem, "response", None) is not None:
        status = problem.response.status_code
        if status in (401, 403, 404):
            return f"the hub has no such model, or none that you may read (HTTP {status})"
        return f"the hub answered HTTP {status}"
    reason = str(problem) or type(problem).__name__
    return f"{endpoint or constants.ENDPOINT} cannot be reached ({reason}), so there may be no network"


def absolute_caches() -> dict[str, str]:
    """Return the cache's variables as absolute paths, for a trainer that starts in another folder."""
    names = (name for name in ("HF_HOME", "HF_HUB_CACHE") if os.environ.get(name))
    return {name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in names}
