"""The files that a path stands for: itself, a glob's matches, a folder's shards, or a saved data set's."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlrun.envs.files import SUFFIXES, BadDataError, suffix_of
from rlrun.envs.layout import Split

_SPLITS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "eval": ("test", "validation", "valid", "val", "dev", "eval"),
}
_ANY_SPLIT = "|".join(name for names in _SPLITS.values() for name in names)
_NOT_DATA = re.compile(r"[._].*|dataset_(infos?|dict)\.json|.*\.txt")
_SAVED = "state.json"
"""`save_to_disk` lists its files here. Others in the folder are caches of `map`."""


def find_files(path: Path, split: Split) -> tuple[Path, ...]:
    """List the files in the order of their numbers, so that shard 2 comes before shard 10."""
    if os.path.isfile(path):
        return (path,)
    if os.path.isdir(path):
        return _in_folder(path, split)
    # The folder that a pattern starts from may have brackets in its name.
    root = next(parent for parent in path.parents if os.path.isdir(parent))
    matches = _in_order(root / name for name in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
    if files := tuple(filter(os.path.isfile, matches)):
        _refuse_several_splits(files, root)
        return files
    return tuple(file for folder in matches if os.path.isdir(folder) for file in _in_folder(folder, split))


def _in_folder(folder: Path, split: Split) -> tuple[Path, ...]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not _NOT_DATA.fullmatch(name)]
        files = (Path(parent, name) for name in names if not _NOT_DATA.fullmatch(name))
        is_saved = _SAVED in names and "dataset_info.json" in names
        found += _saved(Path(parent)) if is_saved else [file for file in files if suffix_of(file) in SUFFIXES]
    found = _of_split(found, folder, split)
    kinds = _in_order({file.with_name(f"*{suffix_of(file)}") for file in found})
    if len(kinds) > 1:
        listed = ", ".join(str(kind.relative_to(folder)) for kind in kinds[:4])
        raise BadDataError(None, f"holds data of several kinds: {listed}. Choose with a glob, such as '{kinds[0]}'")
    return tuple(_in_order(found))


def _of_split(files: list[Path], folder: Path, split: Split) -> list[Path]:
    """Keep one split of a folder that is laid out by them, as `train-0.parquet` or `test/0.arrow`."""
    by_split = _by_split(files, folder, rf"(?:^|/)({_ANY_SPLIT})(?![a-z])")
    wanted = next((name for name in _SPLITS[split] if name in by_split), None)
    if wanted and "train" in by_split and None not in by_split:
        return by_split[wanted]
    if split == "train" and by_split and by_split.keys() <= set(_SPLITS["eval"]):
        first = min(files).relative_to(folder)
        raise BadDataError(None, f"holds no training split, only files such as {first}. To train on those, use a glob")
    _refuse_several_splits(files, folder)
    return files


def _refuse_several_splits(files: Sequence[Path], folder: Path) -> None:
    by_split = _by_split(files, folder, rf"(?<![a-z])({_ANY_SPLIT})(?![a-z])")
    if "train" in by_split and by_split.keys() - {"train", None}:
        listed = " and ".join(str(min(own).relative_to(folder)) for own in by_split.values())
        raise BadDataError(None, f"holds several splits, as {listed}. Choose with a narrower glob, or list the files")


def _by_split(files: Sequence[Path], folder: Path, pattern: str) -> dict[str | None, list[Path]]:
    found: dict[str | None, list[Path]] = {}
    for file in files:
        match = re.search(pattern, str(file.relative_to(folder)).lower())
        found.setdefault(match[1] if match else None, []).append(file)
    return found


def _saved(folder: Path) -> list[Path]:
    try:
        return [folder / one["filename"] for one in json.loads((folder / _SAVED).read_bytes())["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as problem:
        raise BadDataError(None, f"has a damaged {_SAVED}. Call save_to_disk again") from problem


def _in_order(paths: Iterable[Path]) -> list[Path]:
    def numbered(path: Path) -> tuple[list[str | int], Path]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", str(path)))], path

    return sorted(paths, key=numbered)
