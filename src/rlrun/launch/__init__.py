"""A launcher freezes jobs and gets them run. Only this table names them."""

from __future__ import annotations

from rlrun.findings import RlrunError, error
from rlrun.launch.base import Launcher
from rlrun.launch.local import LocalLauncher

_LAUNCHERS: dict[str, Launcher] = {"local": LocalLauncher()}


def get(name: str) -> Launcher:
    if name not in _LAUNCHERS:
        message = f"launcher.name is {name}, but must be one of {', '.join(_LAUNCHERS)}. Extend one in `defaults`."
        raise RlrunError(error("bad-value", message, "launcher.name"))
    return _LAUNCHERS[name]
