"""The launchers by name. Only this table names them."""

from __future__ import annotations

from rlrun.findings import RlrunError, error
from rlrun.launch.base import Launcher, Scheduler
from rlrun.launch.local.resources import LocalLauncher
from rlrun.launch.ray.launcher import RayLauncher
from rlrun.launch.slurm.launcher import SlurmLauncher

SCHEDULERS: dict[str, Scheduler] = {"slurm": SlurmLauncher(), "ray": RayLauncher()}
LAUNCHERS: dict[str, Launcher] = {"local": LocalLauncher(), **SCHEDULERS}


def get(name: str) -> Launcher:
    if name not in LAUNCHERS:
        message = f"launcher.name is {name}, but must be one of {', '.join(LAUNCHERS)}. Extend one in `defaults`."
        raise RlrunError(error("bad-value", message, "launcher.name"))
    return LAUNCHERS[name]
