"""A launcher freezes jobs and gets them run. Only this table names them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rlrun.backends.base import Command, Facts
from rlrun.config.schema import Run
from rlrun.findings import Finding, RlrunError, error
from rlrun.launch.base import Launcher, Progress, Watcher
from rlrun.launch.local import LocalLauncher
from rlrun.probe.needs import Need, WritableRoot
from rlrun.store.job import Job

_LAUNCHERS: dict[str, Launcher] = dict.fromkeys(["local", "slurm", "ray"], LocalLauncher())


def get(name: str) -> Launcher:
    if name not in _LAUNCHERS:
        message = f"launcher.name is {name}, but must be one of {', '.join(_LAUNCHERS)}. Extend one in `defaults`."
        raise RlrunError(error("bad-value", message, "launcher.name"))
    return _LAUNCHERS[name]


def check(run: Run, command: Command, facts: Facts) -> Iterable[Finding]:
    return ()


def needs(run: Run, of_backend: Iterable[Need]) -> Iterable[Need]:
    return [*of_backend, *get(run.launcher.name).needs(run), WritableRoot(run.run.root)]


def preview(jobs: Sequence[Job]) -> list[str]:
    return []


def launch(jobs: Sequence[Job], watcher: Watcher, *, fresh: bool, wait: bool) -> list[Progress]:
    return get(jobs[0].run.launcher.name).launch(jobs, watcher, fresh=fresh)
