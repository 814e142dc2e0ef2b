"""From a run folder back to a job, to launch it as it was frozen."""

from __future__ import annotations

import os
from pathlib import Path

from rlrun.backends.base import Argument, Command, Facts
from rlrun.findings import RlrunError, error
from rlrun.store.folder import RunFolder
from rlrun.store.job import Job
from rlrun.store.parent import read_parent


def thaw(folder: RunFolder) -> Job:
    record = folder.read()
    saved, home = record.saved, Path(record.run.run.root, record.id)
    if not (os.path.exists(home) and home.samefile(folder.path)):
        message = (
            f"{folder.path} was frozen as {home}, and its command names that place. "
            "Move it back, or repeat its `train` command with run.root=PATH."
        )
        raise RlrunError(error("moved-run-folder", message))
    command = Command(
        runner=saved["command"][: -len(saved["args"]) - 1],
        entrypoint=saved["entrypoint"],
        arguments=[Argument(tuple(saved["args"]))],
        variables=saved["variables"],
        directory=saved["workdir"],
        marker=record.marker,
        starts=saved["starts"],
    )
    facts = Facts(record.steps, None, record.digests)
    overrides, parent = saved["overrides"], read_parent(home)
    return Job(
        record.id,
        record.name,
        home,
        record.run,
        facts,
        command,
        overrides,
        is_frozen=True,
        parent=parent,
        pins=record.pins,
    )
