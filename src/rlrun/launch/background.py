"""Carrying on with frozen runs after the user's command has ended."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlrun.runtime.files import make_shared_folder
from rlrun.store.submissions import writing_to


def command(paths: Iterable[str | Path], *flags: str) -> list[str]:
    """Return the command that starts the pending runs among these folders, and carries on these sweeps' halvings."""
    return [sys.executable, "-P", "-m", "rlrun.cli.background", *map(str, paths), *flags]


def spawn(words: Sequence[str], log: Path) -> None:
    """Start a command in a session of its own, so that logging out does not end it."""
    with writing_to(log.parent):
        make_shared_folder(log.parent)
        with log.open("ab") as output:
            subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
