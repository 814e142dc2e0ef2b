"""Find the copy of the framework that a script was written for."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rlrun import backends
from rlrun.importer.launch import Launch
from rlrun.plan.install import holds_package

_DEPTH = 3
"""How many folders down a repository may keep the framework."""


class Tree(NamedTuple):
    """Where a script's trainer comes from."""

    checkout: str
    """The folder that holds the entry point, and in which the trainer starts."""
    framework: str
    """The folder that holds the framework's package."""

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self))


def repository_of(script: str) -> Path | None:
    return next((folder for folder in Path(os.path.abspath(script)).parents if os.path.lexists(folder / ".git")), None)


def find_tree(launch: Launch, script: str, root: Path | None, *, is_given: bool) -> Tree | None:
    """Look where the trainer itself would, then around the script, and then through all of `root`."""
    packages = backends.get(launch.backend).packages
    search_path = [launch.directory, *launch.variables.get("PYTHONPATH", "").split(os.pathsep)]
    if launch.entrypoint.startswith("/"):
        search_path.append(os.path.dirname(launch.entrypoint))
    likely = [Path(os.path.normpath(os.path.join(launch.directory, one))) for one in search_path if "\0" not in one]
    around = [folder for folder in Path(os.path.abspath(script)).parents if root is None or folder.is_relative_to(root)]
    folders = [*likely, *around]
    if root:
        folders = [one for one in folders if one.is_relative_to(root) or not is_given]
        folders += sorted(_below(root), key=lambda one: -len(os.path.commonpath([one, os.path.abspath(script)])))
    framework = next((folder for folder in folders if holds_package(str(folder), packages)), None)
    if framework is None:
        return None
    # A script that is given by its whole path, or is not here, can start anywhere.
    homes = (folder for folder in (*folders[:1], framework, *folders) if _holds_entrypoint(folder, launch.entrypoint))
    return Tree(str(next(homes, framework)), str(framework))


def _below(root: Path) -> Iterator[Path]:
    level: Sequence[Path] = [root]
    for _ in range(_DEPTH):
        yield from level
        level = sorted(one for folder in level for one in folder.glob("[!.]*/") if not one.is_symlink())
    yield from level


def _holds_entrypoint(folder: Path, entrypoint: str) -> bool:
    file = entrypoint if entrypoint.endswith(".py") else f"{entrypoint.replace('.', '/')}.py"
    return "\0" not in file and not os.path.isabs(file) and os.path.isfile(folder / file)
