"""What a reward imports from its own folder, read without running it."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_UNNAMED_PACKAGE = "_reward_package"
_INIT = "__init__.py"


class Imports(NamedTuple):
    package: str = ""
    """The name under which the reward's folder must be importable, if the reward takes it for a package."""
    left_out: tuple[Path, ...] = ()
    """The files and folders beside the reward that it imports, and that its copy lacks."""


def follow_imports(main: Path, copied: Mapping[str, Path]) -> Imports:
    """`copied` has each file of the copy, under its name there."""
    home = main.parent

    def files_of(module: Sequence[str]) -> list[str]:
        stems = ("/".join(module[:end]) for end in range(1, len(module) + 1))
        names = (name for stem in stems for name in (f"{stem}.py", f"{stem}/{_INIT}"))
        return [name for name in names if name in copied or os.path.isfile(home / name)]

    names, left_out, is_named, is_relative = [main.name], set[Path](), False, False
    for name in names:
        folders = name.split("/")[:-1]
        for level, module in _imports(copied.get(name, home / name)):
            if level:
                is_relative |= level == len(folders) + 1
                found = files_of([*folders[: len(folders) + 1 - level], *module]) if level <= len(folders) + 1 else []
            elif module[0] in sys.stdlib_module_names:
                continue
            elif not (found := files_of(module)) and module[0] == home.name:
                found = [_INIT] * (_INIT in copied) + files_of(module[1:])
                found = found or [_INIT] * os.path.isfile(home / _INIT)
                is_named |= bool(found)
            left_out.update(home / one.partition("/")[0] for one in found if one not in copied)
            # A folder that was left out may be a whole framework's checkout, and is not read.
            names += [one for one in found if one not in names and (one in copied or "/" not in one)]
    # A part of a package would hide the whole of it, where that is installed.
    package = home.name if is_named and not left_out else _UNNAMED_PACKAGE if is_relative else ""
    return Imports(package, tuple(sorted(left_out)))


def _imports(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each one's leading dots, and its dotted name."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # The check of its source, or the trial, reports that.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = node.module.split(".") if node.module else []
            yield from ((node.level, [*parents, alias.name]) for alias in node.names)
