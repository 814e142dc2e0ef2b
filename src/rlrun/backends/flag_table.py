"""The flags that an argparse parser declares, and whether a value suits one."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rlrun.config.types import NativeValue

_READERS: Mapping[str, tuple[Callable[[str], object], str]] = {
    "int": (int, "an integer"),
    "float": (float, "a number"),
    "json": (json.loads, "JSON"),
    "str": (str, "text"),
}


class Flag(NamedTuple):
    kind: str | None = None
    """`switch`, `int`, `float`, `json` or `str`; None where only the name is recorded."""
    takes_list: bool = False
    choices: tuple[str, ...] = ()

    def objection(self, value: NativeValue) -> str | None:
        """What the flag takes, if that is not `value`."""
        if self.kind is None:
            return None
        if self.kind == "switch":
            return None if isinstance(value, bool) else "true or false"
        read, description = _READERS[self.kind]
        if value is True or value == []:
            return description
        words = [str(item) for item in (value if isinstance(value, list) else [value])]
        if len(words) > 1 and not self.takes_list:
            return "one value"
        if self.choices and not set(words) <= set(self.choices):
            return f"one of {', '.join(self.choices)}"
        try:
            for word in words:
                read(word)
        except ValueError:
            return description
        if len(words) > 1 and self.kind == "str" and any(word.startswith("-") for word in words):
            return "no item that starts with a dash"
        return None


def read_flag(kind: str = "", *choices: str) -> Flag:
    """Dots after the kind mean that the flag takes a list."""
    return Flag(kind.removesuffix("...") or None, kind.endswith("..."), choices)


def read_table(text: str) -> Mapping[str, Flag]:
    """Each line is `NAME [KIND[...] [CHOICE ...]]`, or a comment."""
    rows = (line.split() for line in text.splitlines() if line and not line.startswith("#"))
    return {name: read_flag(*details) for name, *details in rows}
