"""Native values, as a parser gives them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from typing import Any


def mapped(value: Any, change: Callable[[str], Any]) -> Any:
    """With each text in it changed."""
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def is_plain(value: Any) -> bool:
    """Whether a native key can have it: not null, a mapping, a list of lists, or a number without end."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item)) for item in items)


def same(first: Any, second: Any) -> bool:
    """1e-6 is 0.000001, a list of one is that one, and a relative path is its absolute one."""
    first, second = (value[0] if isinstance(value, list) and len(value) == 1 else value for value in (first, second))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, str) and isinstance(second, str):
        given, planned = first.replace("\\${", "${"), second.replace("\\${", "${")
        return given == planned or (planned.startswith("/") and os.path.abspath(os.path.expanduser(given)) == planned)
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def variable_for(argument: str) -> str:
    """The variable that takes the place of a secret's flag or dotted key."""
    return "WANDB_API_KEY" if argument == "wandb-key" else re.sub(r"\W", "_", argument.rpartition(".")[2]).upper()
