"""A script's text, places in it, and the limits on reading it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from rlrun.config.yaml_file import not_utf8
from rlrun.findings import RlrunError, error

MAX_BYTES = 2**20
MAX_DEPTH = 30
"""Of functions, sourced files and substitutions within one another."""
MAX_STEPS = 40_000
_CHARACTERS_PER_STEP = 200


class Place(NamedTuple):
    """A line of a script."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def unreadable(place: Place, reason: str) -> RlrunError:
    """Build the error for a line that cannot be understood. The line is never quoted: it may hold a secret."""
    return RlrunError(error("script-not-understood", f"{place}: {reason}"))


def too_large(place: Place, what: str) -> RlrunError:
    message = f"{place}: {what}, which is more than a launch script needs. Import a copy without that part."
    return RlrunError(error("script-too-large", message))


@dataclass
class Budget:
    """A limit on the work of a whole import, so that no script can take long or fill the memory."""

    steps: float = MAX_STEPS

    def spend(self, place: Place, steps: float = 1, *, characters: int = 0) -> None:
        if characters > MAX_BYTES:
            raise too_large(place, "a value grows beyond 1 MiB")
        self.steps -= steps + characters / _CHARACTERS_PER_STEP
        if self.steps < 0:
            raise too_large(place, f"the script is still not at its end after {MAX_STEPS:,} steps")


def read_script(path: str) -> str:
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device may never end.
            raise RlrunError(error("bad-script", f"{path} is not a file. Give the path of one bash script."))
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as problem:
        raise RlrunError(error("bad-script", f"{path} cannot be read: {problem.strerror}.")) from problem
    if len(data) > MAX_BYTES:
        raise too_large(Place(path, 1), "the file is over 1 MiB")
    try:
        text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as problem:
        raise RlrunError(error("bad-script", f"{path} {not_utf8(problem)}")) from problem
    if "\0" in text:
        raise RlrunError(error("bad-script", f"{path} is not text. Give the path of a bash script."))
    return text
