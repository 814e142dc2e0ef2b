"""Starting the trainer once, on all of its nodes, and ending it."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

from rlrun.runtime import image_check, inheritance, processes
from rlrun.runtime.job_environment import JobEnvironment
from rlrun.runtime.launch_spec import SCRIPT_FILE, LaunchSpec
from rlrun.runtime.mailbox import CHECK_IMAGE, HALT, SAVE, Mailbox, Outcome
from rlrun.runtime.state import (
    State,
    log_path,
)


class Attempt:
    """One start of the trainer, as the supervisor sees it."""

    def __init__(self, run_dir: Path, state: State, spec: LaunchSpec, job: JobEnvironment, lock: BinaryIO) -> None:
        number = state.attempt
        self._mailbox, self._runner, self._asked_to_save = Mailbox(run_dir, number), job.node_runner, False
        self._run_dir = run_dir
        self._mailbox.open()
        if image_check.is_due(run_dir):
            self._mailbox.post(CHECK_IMAGE)
        command = [*spec.container, "sh", str(run_dir / SCRIPT_FILE), "--node", f"--attempt={number}"]
        command += [f"--save-every={state.save_every}"] if state.save_every else []
        command = job.on_all_nodes([*command, "--under-srun"]) if job.node_runner else command
        with log_path(run_dir, number).open("ab") as output:
            # The node shares the lock, so the run has an owner for as long as anything writes to it.
            self._process = processes.start([*inheritance.preparation(run_dir), *command], output, keep=[lock.fileno()])

    def has_ended(self, within_seconds: float) -> bool:
        return processes.wait(self._process, within_seconds)

    def ask_to_save(self) -> None:
        if not self._asked_to_save:
            self._asked_to_save = True
            self._post(SAVE)

    def finish(self, spared: Collection[int]) -> Outcome:
        """Stop the attempt if it is still running, and return its outcome."""
        if not self.has_ended(0):
            self._post(HALT)
            if not self._runner:  # srun would answer with SIGKILL.
                self._process.terminate()
            self.has_ended(3 * processes.GRACE_SECONDS)
        processes.stop(self._process)
        processes.kill_descendants(spared)
        outcomes, status = self._mailbox.outcomes(), self._process.returncode
        self._mailbox.close()
        if outcomes and (outcomes[0].status or not status):
            return outcomes[0]
        if status and (unconverted := list(inheritance.unconverted(self._run_dir))):
            return Outcome.of(f"the converter of {unconverted[0]}", status)
        if self._runner and 128 < status < 128 + signal.NSIG:
            status = 128 - status
        # With no status at all, a node was told to stop by someone else.
        return Outcome.of(self._runner or SCRIPT_FILE, status or -signal.SIGTERM)

    def _post(self, order: str) -> None:
        with contextlib.suppress(OSError):  # On a full disk, signals have to do.
            self._mailbox.post(order)
