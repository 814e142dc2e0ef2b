"""Data sets on the Hugging Face hub. Each is fetched once into one file, which planning then reads as any other."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from rlrun.findings import RlrunError, needs
from rlrun.runtime.files import cache_folder


def cached_file(name: str) -> Path:
    return cache_folder() / "data" / f"{quote(name, safe='')}.parquet"


def with_split(name: str, key: str) -> str:
    """Add the default split for the Run key `key`, unless the name has one."""
    split = "test" if key.startswith("env.eval_data") else "train"
    return name if ":" in name else f"{name}:{split}"


def download(name: str, key: str | None = None) -> None:
    """Fetch `OWNER/NAME[:CONFIG]:SPLIT` into the cache. `key` is the Run key that names it."""
    import datasets

    repository, *config, split = name.split(":")
    target = cached_file(name)
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        rows = datasets.load_dataset(repository, *config, split=split)
        target.parent.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(partial)
        partial.replace(target)
    except Exception as problem:  # The library passes on those of its HTTP client, of Arrow and of the file system.
        reason = " ".join(str(problem).split()).rstrip(".") or type(problem).__name__
        if key is None:
            raise RlrunError(needs("missing-data", f"{name} could not be fetched from the hub: {reason}.")) from problem
        message = (
            f"{key} is {name}, which is no file here, and could not be fetched from the hub: {reason}. "
            f"Give a copy with {key}=FILE."
        )
        raise RlrunError(needs("missing-data", message, key)) from problem
    finally:
        if partial.exists():
            partial.unlink()
