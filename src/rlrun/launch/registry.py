"""The launchers by name. `LAUNCHER_PROPERTIES`, `JOB_ENVIRONMENTS` and `launchers/` list the same names."""

from __future__ import annotations

from rlrun.config.schema.placement import launcher_properties
from rlrun.launch.base import Launcher, Scheduler
from rlrun.launch.local import LocalLauncher
from rlrun.launch.ray.launcher import RayLauncher
from rlrun.launch.slurm.launcher import SlurmLauncher

SCHEDULERS: dict[str, Scheduler] = {"slurm": SlurmLauncher(), "ray": RayLauncher()}
LAUNCHERS: dict[str, Launcher] = {"local": LocalLauncher(), **SCHEDULERS}


def get(name: str) -> Launcher:
    launcher_properties(name)  # Refuses an unknown name.
    return LAUNCHERS[name]
