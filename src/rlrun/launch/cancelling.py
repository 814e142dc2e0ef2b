"""Stopping runs, wherever they are."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from rlrun.launch.registry import SCHEDULERS
from rlrun.launch.standing import states
from rlrun.runtime.state import CANCEL_FILE
from rlrun.runtime.submission import read_submission
from rlrun.store.folder import RunFolder
from rlrun.store.submissions import writing_to

PATIENCE_SECONDS = 60.0


def cancel(folders: Sequence[RunFolder]) -> list[RunFolder]:
    """Waits a while for them to stop, and returns those that have not."""
    live = {folder: state for folder, state in zip(folders, states(folders), strict=True) if state.is_live}
    submissions = {folder: read_submission(folder.path) for folder in live}
    try:
        for folder in live:
            with writing_to(folder.path):
                (folder.path / CANCEL_FILE).touch()
    finally:  # A full disk must not keep a job on its GPUs.
        for name, scheduler in SCHEDULERS.items():
            if own := {folder.path: each for folder, each in submissions.items() if each and each.launcher == name}:
                scheduler.cancel(own)
    for folder, state in live.items():
        if state.state == "pending":
            folder.settle(replace(state, state="cancelled", reason=None), submissions[folder])
    waiting, deadline = list(live), time.monotonic() + PATIENCE_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.5)
        stopping = zip(waiting, states(waiting), strict=True)
        waiting = [folder for folder, state in stopping if state.is_live or folder.is_owned()]
    return waiting
