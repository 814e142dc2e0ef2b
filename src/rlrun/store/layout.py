"""Names under a run root. Tab completion reads these, so nothing heavy is imported here."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

RECORD_FILE = "run.json"
CODE_FOLDER = "code"
"""In a run's `env/`: the copy of its reward."""


def is_set_aside(folder: Path) -> bool:
    """Return whether `--fresh` renamed this folder, to make room for a new start."""
    return re.search(r"\.old\d+$", folder.name) is not None


def set_aside_name(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}.old{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def shown_id(folder: Path, run_id: str) -> str:
    """Return the id to show for a folder. One that was set aside must not pass for the run that replaced it."""
    return folder.name if is_set_aside(folder) or folder.name.startswith(f"{run_id}.") else run_id


def code_folder(number: int) -> str:
    """Name the folder, in `env/`, of the reward that has this place among the env's."""
    return f"{CODE_FOLDER}-{number + 1}" if number else CODE_FOLDER


def agent_folder(number: int) -> str:
    """Name the folder, in `env/`, of the interaction or the tools that have this place among the env's."""
    return f"agent-{number + 1}" if number else "agent"


def rows_folder(split: str, name: str) -> str:
    """Name the folder, in `env/`, of a data set's rows."""
    return f"rows/{split}-{name}" if name else f"rows/{split}"
