"""Hugging Face models: in a folder, in the download cache, or on the hub."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

HUB_TIMEOUT_SECONDS = 30
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_LFS_POINTER = b"version https://git-lfs"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "*.tiktoken", "*.model")


def missing_parts(folder: Path, *, weights: bool, tokenizer: bool) -> list[str]:
    """What a model folder lacks, in words."""
    wanted = {"config.json": ("config.json",), "weights": _WEIGHTS} if weights else {}
    wanted |= {"tokenizer": _TOKENIZERS} if tokenizer else {}
    missing = [
        part
        for part, patterns in wanted.items()
        if not any(_is_there(file) for pattern in patterns for file in folder.glob(pattern))
    ]
    return missing or (_missing_shards(folder)[:1] if weights else [])


def _is_there(file: Path) -> bool:
    """A copy of the cache may have links to nothing, and a clone without Git LFS has a pointer for a large file."""
    try:
        with file.open("rb") as stream:
            return stream.read(len(_LFS_POINTER)) != _LFS_POINTER
    except OSError:
        return False


def _missing_shards(folder: Path) -> list[str]:
    """What an interrupted download or copy has left out of the first form of the weights that is there."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if _is_there(folder / name):
            break
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = set(json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values())
            missing = [shard for shard in sorted(shards) if not _is_there(folder / shard)]
            # The index of a form that was not downloaded at all says nothing about the other.
            if len(missing) < len(shards):
                return missing
    return []


def cache() -> Path:
    """Importing the hub's client to ask would be slow."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expanduser(os.path.expandvars(folder)))


def cached_folder(name: str) -> Path | None:
    """Where the download cache holds a model's main branch."""
    repository = cache() / ("models--" + name.replace("/", "--"))
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None


def is_cached(name: str, *, weights: bool, tokenizer: bool) -> bool:
    folder = cached_folder(name)
    return folder is not None and not missing_parts(folder, weights=weights, tokenizer=tokenizer)


def read_config(source: str) -> dict[str, Any]:
    """The config.json of a folder or of a cached model; empty if there is none to read."""
    folder = Path(source) if os.path.isabs(source) else cached_folder(source)
    try:
        config = json.loads((folder / "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def download_obstacle(name: str, filename: str) -> str | None:
    """Why a file of this model cannot be downloaded now, or None if it can."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        get_hf_file_metadata(hf_hub_url(name, filename), timeout=HUB_TIMEOUT_SECONDS)
    except errors.OfflineModeIsEnabled:
        return "HF_HUB_OFFLINE forbids a download"
    except errors.GatedRepoError:
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    except errors.HFValidationError:
        return "it is not a valid hub name"
    except errors.HfHubHTTPError as problem:
        status = problem.response.status_code
        if status in (401, 403, 404):
            return f"the hub has no such model, or none that you may read (HTTP {status})"
        return f"the hub answered HTTP {status}"
    except Exception as problem:  # The hub's HTTP library, and so its exceptions, differ between versions.
        return (
            f"{constants.ENDPOINT} cannot be reached ({problem or type(problem).__name__}), so there may be no network"
        )
    return None


def absolute_caches() -> dict[str, str]:
    """The variables that place the download cache, for a trainer that starts in another folder."""
    names = (name for name in ("HF_HOME", "HF_HUB_CACHE") if os.environ.get(name))
    return {name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in names}
